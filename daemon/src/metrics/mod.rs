//! The `/metrics` page. `docs/metrics.md` lists what is on it.

mod control;
mod page;
mod ports;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::{JoinSet, spawn_blocking};

use crate::engine::Command;
use crate::service::Roster;
use page::Page;
use ports::PortCounters;

const INDEX: &str = "<h1>roceccd</h1><p><a href=\"/metrics\">Metrics</a></p>\n";

#[derive(Clone)]
struct Exporter {
    roster: Roster,
    /// Held for a whole scrape, so that a flood of them reaches the control loops one at a time.
    counters: Arc<Mutex<PortCounters>>,
}

pub async fn serve(listener: TcpListener, roster: Roster) {
    let routes = Router::new()
        .route("/", get(Html(INDEX)))
        .route("/healthz", get("ok\n"))
        .route("/metrics", get(scrape))
        .with_state(Exporter { roster, counters: Arc::default() });
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!("no longer serving metrics: {error}");
    }
}

async fn scrape(State(exporter): State<Exporter>) -> impl IntoResponse {
    let mut counters = exporter.counters.lock_owned().await;
    let devices = exporter.roster.borrow().clone();
    // All at once, so that several hung loops take no longer than one.
    let asked: JoinSet<_> = (devices.iter().cloned())
        .map(|device| async move { (device.engine.ask(Command::Snapshot).await.ok(), device) })
        .collect();
    let mut snapshots = asked.join_all().await;
    snapshots.sort_by(|a, b| a.1.name.cmp(&b.1.name));
    let text = spawn_blocking(move || {
        let mut page = Page::default();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        page.gauge("build_info", "The daemon's version.", &version, 1.0);
        for (snapshot, device) in &snapshots {
            control::write(&mut page, device, snapshot.as_deref());
        }
        counters.write(&mut page, &devices);
        page.into_text()
    });
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.await.unwrap_or_default())
}
