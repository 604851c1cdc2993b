use super::*;
use crate::units::{Bytes, Span, Time};

fn run(cc: cc::Name, mean_us: f64, queue: u64) -> Run {
    let job = JobResult {
        name: "<b>train".into(),
        mean_us,
        total_us: 2.0 * mean_us,
        jain: 1.0,
        iterations_us: vec![mean_us; 2],
        ..JobResult::default()
    };
    let mut line = Line::new("<i>port");
    (0..100_000).for_each(|step| line.push(Time::ZERO + Span::micros(step), queue as f64));
    let traces = Traces { queue: vec![line], ..Traces::default() };
    Run { jobs: vec![job], queue_p99_bytes: Some(queue), traces, ..Run::new(cc, 1) }
}

fn report() -> Report {
    Report::new(
        Engine::Sim,
        "s.toml",
        vec![run(cc::Name::None, 2000.0, 2 << 20), run(cc::Name::Swift, 250.0, 2048)],
    )
}

#[test]
fn the_table_says_what_changed() {
    let table = report().table();
    for text in [
        "s.toml: simulated",
        "swift against none",
        "train iterates 8.0 times as fast (2.00ms -> 250.00us)",
        "from 2.0MiB to 2.0KiB",
    ] {
        assert!(table.contains(text), "{table}");
    }
    assert!(!table.contains("drops"), "a figure that nobody measured has no column");
}

#[test]
fn json_reads_back_without_the_traces() {
    let mut report = report();
    report.runs[0].extra.insert("marks".into(), 7.into());
    let read = Report::from_json(&report.to_json()).unwrap();
    report.runs.iter_mut().for_each(|run| run.traces = Traces::default());
    assert_eq!(read, report);
}

#[test]
fn a_line_stays_short_and_keeps_its_span() {
    let points: Vec<_> = report().runs[1].traces.queue[0].points().collect();
    assert!((250..=600).contains(&points.len()));
    assert!(points[points.len() - 1].0 > 99_000.0 && points.iter().all(|point| point.1 == 2048.0));
}

#[test]
fn percentiles_are_those_of_the_hpcc_scripts() {
    let flow = |n| FlowRecord {
        size: Bytes::new(1000),
        completion: Span::micros(n),
        ideal: Span::micros(2),
    };
    let flows = FlowSummary::new((1..=100).map(flow).collect()).unwrap();
    assert_eq!((flows.slowdown_p50, flows.slowdown_p95, flows.slowdown_p99), (25.5, 48.0, 50.0));
    assert_eq!((flows.fct_mean_us, flows.fct_max_us, flows.by_size.len()), (50.5, 100.0, 1));
}

#[cfg(feature = "plots")]
#[test]
fn the_page_keeps_names_as_text() {
    let page = report().html();
    assert_eq!(page.matches("<svg").count(), 3);
    assert!(page.contains("&lt;b&gt;train") && page.contains("&lt;i&gt;port"));
    assert!(!page.contains("<b>train") && !page.contains("<i>port") && !page.contains("src="));
}
