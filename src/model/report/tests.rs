use super::*;
use rocecc_core::units::Bytes;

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
        "train iterates 8.0 times as fast (2000.00us -> 250.00us)",
        "from 2048.0KiB to 2.0KiB",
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

#[test]
fn several_seeds_give_a_mean_and_a_spread_and_are_compared_in_pairs() {
    let seeded = |cc, seed, mean_us| Run { seed, ..run(cc, mean_us, 2048) };
    let (none, swift) = (cc::Name::None, cc::Name::Swift);
    let runs =
        [(none, 1, 100.0), (none, 2, 200.0), (none, 3, 600.0), (swift, 1, 70.0), (swift, 2, 80.0)];
    let runs = runs.map(|(cc, seed, mean_us)| seeded(cc, seed, mean_us));
    let report = Report::new(Engine::Sim, "s.toml", runs.into());
    let json: Value = report.to_json().parse().unwrap();
    let figure = |key: &str| json["summary"][0][key].as_f64().unwrap().round();
    assert_eq!(
        ["seeds", "mean", "sd", "min", "max"].map(figure),
        [3.0, 300.0, 265.0, 100.0, 600.0]
    );
    let table = report.table();
    assert!(table.contains("300.00us   264.58us  100.00us  600.00us"), "{table}");
    assert!(
        table.contains("means of 2 seeds") && table.contains("(150.00us -> 75.00us)"),
        "{table}"
    );
}

#[test]
fn the_ideal_time_is_that_of_the_busiest_link() {
    let text = "fabric = { topology = 'clos', hosts = 8, tors = 2, spines = 2, link_rate = '100G' }
        job = [
            { name = 'in', kind = 'incast', from = '1-3', to = 0, size = '4MiB', compute = '1ms' },
            { name = 'ring', kind = 'allreduce', hosts = '0-3', size = '4MiB' },
            { name = 'all', kind = 'alltoall', size = '28MiB' },
            { name = 'flows', kind = 'flows', distribution = 'FbHdp', load = 0.1, duration = '1ms' },
        ]";
    let run = Run::default().with_ideal_times(&Scenario::from_text("s", text, &[]).unwrap());
    // 4 MiB are 1,024 packets of 4,178 bytes. A rack's 16 such messages share two trunks.
    let message_us = 1024.0 * 4178.0 * 8.0 / 100e3;
    for (job, expected) in
        [("in", 1000.0 + 3.0 * message_us), ("ring", 1.5 * message_us), ("all", 8.0 * message_us)]
    {
        assert!((run.ideal_us(job).unwrap() - expected).abs() < 0.01, "{job}: {:?}", run.extra);
    }
    assert_eq!(run.ideal_us("flows"), None);
}

#[test]
fn ports_are_named_by_tier() {
    let links = [(4, 0), (5, 1), (4, 6), (5, 7), (6, 8), (7, 8)];
    let ports = links.iter().flat_map(|&(a, b)| [(a, b), (b, a)]).filter(|&(node, _)| node > 1);
    let names = PortNames::new(&ports.collect::<Vec<_>>());
    let named = [(5, 1), (5, 7), (8, 6)].map(|(node, peer)| names.name(node, peer));
    assert_eq!(named, ["tor1 to host1", "tor1 to spine1", "core0 to spine0"]);
}

#[cfg(feature = "plots")]
#[test]
fn the_page_keeps_names_as_text() {
    let page = report().html();
    assert_eq!(page.matches("<svg").count(), 5);
    assert!(page.contains("&lt;b&gt;train") && page.contains("&lt;i&gt;port"));
    assert!(!page.contains("<b>train") && !page.contains("<i>port") && !page.contains("src="));
}

#[cfg(feature = "plots")]
#[test]
fn a_port_keeps_its_colour_and_a_saved_chart_its_legend() {
    let mut report = report();
    report.runs[1].traces.queue.insert(0, Line::new("fuller port"));
    let page = report.html();
    let colour = |before: &'_ str| {
        before.rsplit_once("rgb(").unwrap().1.split(')').next().unwrap().to_owned()
    };
    let colours = |label: &str| -> Vec<_> {
        page.match_indices(label).map(|(at, _)| colour(&page[..at])).collect()
    };
    let (port, fuller) = (colours("&lt;i&gt;port"), colours(">fuller port"));
    assert!(port.len() == 2 && port[0] == port[1] && port[0] != fuller[0], "{port:?}, {fuller:?}");
    let saved: Vec<_> =
        page.split("href=\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert_eq!(saved.len(), page.matches("<svg").count());
    assert!(
        ["%3Efuller port%3C", "queue (MiB)", "time (ms)"]
            .iter()
            .all(|text| saved[4].contains(text))
    );
}
