//! What a slower control loop and another chunk size cost each algorithm in an incast.

use crate::{change, print_header, print_row, scenario};
use rayon::prelude::*;
use rocecc_core::cc::Name;
use rocecc_model::report::Run;
use rocecc_sim::simulate;

const DELAYS: [&str; 3] = ["2us", "10us", "100us"];
const CHUNKS: [&str; 2] = ["4KiB", "64KiB"];

fn run(cc: Name, delay: &str, chunk: Option<&str>) -> anyhow::Result<Run> {
    let mut settings = vec!["fabric.link_rate=400G".into(), format!("control.loop_delay={delay}")];
    settings.extend(chunk.map(|chunk| format!("control.chunk={chunk}")));
    simulate(&scenario("scenarios/loop-delay.toml", &settings)?, cc, 1, &mut ())
}

pub fn print() -> anyhow::Result<()> {
    let baseline = run(Name::None, DELAYS[0], None)?;
    let queue = |run: &Run| run.queue_p99_bytes.unwrap_or(0) / 1024;
    let total = |run: &Run| run.jobs[0].total_us;
    println!("`none` takes {:.0} us and queues {} KiB.\n", total(&baseline), queue(&baseline));
    let by_delay = DELAYS.map(|delay| (format!("delay {delay}"), delay, None));
    let by_chunk = CHUNKS.map(|chunk| (format!("chunk {chunk}"), DELAYS[0], Some(chunk)));
    let columns = [&by_delay[..], &by_chunk].concat();
    let headings = columns.iter().map(|(heading, ..)| heading.as_str());
    print_header(&["algorithm"].into_iter().chain(headings).collect::<Vec<_>>());
    for &cc in Name::ALL.iter().filter(|&&cc| cc != Name::None) {
        let cell = |&(_, delay, chunk): &(String, &str, Option<&str>)| {
            let run = run(cc, delay, chunk)?;
            anyhow::Ok(format!("{}, {}", change(total(&run), total(&baseline)), queue(&run)))
        };
        let cells: Vec<String> = columns.par_iter().map(cell).collect::<Result<_, _>>()?;
        print_row(&[vec![format!("`{cc}`")], cells].concat());
    }
    Ok(())
}
