//! The `/metrics` page. `docs/metrics.md` lists what is on it.

mod control;
mod page;
mod ports;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use rocecc_client::topic::Topic;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::{JoinSet, spawn_blocking};

use crate::device::Device;
use crate::engine::Command;
use crate::exposure::StatusPage;
use crate::service::Roster;
use page::Page;

const INDEX: &str = "<h1>roceccd</h1><p><a href=\"/metrics\">Metrics</a></p>\n";

#[derive(Clone)]
struct Exporter {
    roster: Roster,
    /// Held for a whole scrape, so that a flood of them reaches the control loops one at a time.
    scraping: Arc<Mutex<()>>,
    status: Arc<StatusPage>,
}

pub async fn serve(listener: TcpListener, roster: Roster) {
    let status = StatusPage::new(roster.clone()).into();
    let routes = Router::new()
        .route("/", get(Html(INDEX)))
        .route("/healthz", get("ok\n"))
        .route("/metrics", get(scrape))
        .route("/status", get(show_status))
        .with_state(Exporter { roster, scraping: Arc::default(), status });
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!("no longer serving metrics: {error}");
    }
}

async fn show_status(State(exporter): State<Exporter>, uri: Uri) -> impl IntoResponse {
    let topic = uri.query().and_then(Topic::from_query);
    exporter.status.json(topic).await.map(|json| ([(CONTENT_TYPE, "application/json")], json))
}

async fn scrape(State(exporter): State<Exporter>) -> impl IntoResponse {
    let _one_at_a_time = exporter.scraping.lock().await;
    let devices = exporter.roster.borrow().clone();
    let read = |device: Arc<Device>| async move {
        (device.engine.ask(Command::Snapshot).await.ok(), device.read_ports().await, device)
    };
    // All at once, so that several hung loops take no longer than one.
    let mut snapshots = JoinSet::from_iter(devices.into_iter().map(read)).join_all().await;
    snapshots.sort_by(|a, b| a.2.name.cmp(&b.2.name));
    let text = spawn_blocking(move || {
        let mut page = Page::default();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        page.gauge("build_info", "The daemon's version.", &version, 1.0);
        for (snapshot, readings, device) in &snapshots {
            control::write(&mut page, device, snapshot.as_deref());
            readings.iter().for_each(|reading| ports::write(&mut page, &device.name, reading));
        }
        page.into_text()
    });
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.await.unwrap_or_default())
}
