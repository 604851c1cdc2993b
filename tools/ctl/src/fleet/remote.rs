//! Reading other hosts' `/status` pages, all at once.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rocecc_client::status::HostStatus;
use rocecc_client::topic::Topic;
use serde_json::Value;
use ureq::Agent;

use super::host_list::Host;

/// The status of some 100,000 flows.
const MAX_ANSWER: u64 = 64 << 20;
const MAX_REASON: usize = 200;
const BUFFER_LEN: usize = 16 << 10;

/// Each host's status and when it came, or why there is none.
pub fn ask_all(
    hosts: &[Host],
    topic: Option<Topic>,
    timeout: Duration,
) -> Vec<Result<(HostStatus, Instant), String>> {
    // The usual soft limit is 1,024 descriptors. If it stays, the hosts beyond it say so.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    // Only the hosts that were named are spoken to: no proxy, and no redirect.
    let config = (Agent::config_builder().proxy(None).max_redirects(0))
        .max_idle_connections(0)
        .input_buffer_size(BUFFER_LEN)
        .output_buffer_size(BUFFER_LEN)
        .max_response_header_size(BUFFER_LEN)
        .http_status_as_error(false)
        .timeout_global(Some(timeout));
    let agent = &Agent::from(config.build());
    let query = &topic.map(|topic| format!("?{}", topic.to_query())).unwrap_or_default();
    let pages: Vec<_> = thread::scope(|scope| {
        let start =
            |host| thread::Builder::new().spawn_scoped(scope, move || get(agent, host, query));
        let threads: Vec<_> = hosts.iter().map(start).collect();
        let finish = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| {
            thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(finish).collect()
    });
    // Parsing waits until all have answered, so that it uses up no host's time.
    let read = |page: Result<Page, _>| page.map_err(|error| explain(error, timeout))?.parse();
    pages.into_iter().map(read).collect()
}

struct Page {
    code: u16,
    body: Vec<u8>,
    came_at: Instant,
}

fn get(agent: &Agent, host: &Host, query: &str) -> Result<Page, ureq::Error> {
    let mut response = agent.get(format!("http://{}/status{query}", host.authority)).call()?;
    let body = response.body_mut().with_config().limit(MAX_ANSWER).read_to_vec()?;
    Ok(Page { code: response.status().as_u16(), body, came_at: Instant::now() })
}

fn explain(error: ureq::Error, timeout: Duration) -> String {
    match error {
        ureq::Error::Timeout(_) => format!("no answer in {timeout:?}"),
        ureq::Error::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
            "nothing listens there; roceccd must run, with a `metrics` address other than loopback"
                .into()
        }
        ureq::Error::Io(error) => error.to_string(),
        other => printable(&other.to_string()),
    }
}

impl Page {
    fn parse(self) -> Result<(HostStatus, Instant), String> {
        match self.code {
            200 => {}
            403 | 503 => {
                let reason = printable(String::from_utf8_lossy(&self.body).trim());
                return Err(reason.chars().take(MAX_REASON).collect());
            }
            404 => return Err("it has no status page; its roceccd may be an older one".into()),
            code => return Err(format!("it answers with HTTP status {code}")),
        }
        let unreadable = |_| "its answer is not that of a roceccd".to_owned();
        let mut json = serde_json::from_slice(&self.body).map_err(unreadable)?;
        make_printable(&mut json);
        Ok((serde_json::from_value(json).map_err(unreadable)?, self.came_at))
    }
}

/// Another host's text must not steer this terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

fn make_printable(json: &mut Value) {
    match json {
        Value::String(text) if text.contains(char::is_control) => *text = printable(text),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => fields.values_mut().for_each(make_printable),
        _ => {}
    }
}
