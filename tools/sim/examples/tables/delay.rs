//! What a slower control loop and another chunk size cost each algorithm in an incast.

use crate::{change, print_header, print_row, scenario};
use rayon::prelude::*;
use rocecc::cc::Name;
use rocecc::report::Run;
use rocecc_sim::simulate;

const DELAYS: [&str; 3] = ["1us", "10us", "100us"];
const CHUNKS: [&str; 5] = ["4KiB", "8KiB", "16KiB", "32KiB", "64KiB"];

fn run(cc: Name, rate: &str, delay: &str, chunk: &str) -> anyhow::Result<Run> {
    let settings = [
        format!("fabric.link_rate={rate}"),
        format!("control.loop_delay={delay}"),
        format!("control.chunk={chunk}"),
    ];
    simulate(&scenario("scenarios/loop-delay.toml", &settings)?, cc, 1, &mut ())
}

pub fn print() -> anyhow::Result<()> {
    for rate in ["100Gbps", "400Gbps"] {
        let baseline = run(Name::None, rate, DELAYS[0], CHUNKS[2])?;
        let queue = |run: &Run| run.queue_p99_bytes.unwrap_or(0) / 1024;
        let total = |run: &Run| run.jobs[0].total_us;
        println!(
            "At {rate}, where `none` takes {:.0} us and queues {} KiB:\n",
            total(&baseline),
            queue(&baseline)
        );
        print_header(&[&["algorithm", "loop delay"][..], &CHUNKS].concat());
        for &cc in Name::ALL.iter().filter(|&&cc| cc != Name::None) {
            for delay in DELAYS {
                let cell = |chunk: &&str| {
                    let run = run(cc, rate, delay, chunk)?;
                    anyhow::Ok(format!(
                        "{}, {}",
                        change(total(&run), total(&baseline)),
                        queue(&run)
                    ))
                };
                let cells: Vec<String> = CHUNKS.par_iter().map(cell).collect::<Result<_, _>>()?;
                print_row(&[vec![format!("`{cc}`"), delay.to_owned()], cells].concat());
            }
        }
        println!();
    }
    Ok(())
}
