use crate::harness::Lab;

#[test]
fn daemons_agree_on_classes_and_on_slots() {
    // The scenario's own times on the wire, in a quarter of the packets.
    let scaled = "--set fabric.link_rate=6.25G --set job.a.size=128KiB --set job.b.size=128KiB";
    let short = "--set job.a.iterations=12 --set job.b.iterations=12";
    let sweep = "--cc dcqcn --sweep control.interleave=off,priority,schedule";
    let runs = Lab::run(&format!("scenarios/two-jobs.toml {scaled} {short} {sweep}")).runs;
    let [off, priority, schedule] = &runs[..] else { panic!("three runs") };
    for run in [priority, schedule] {
        for (job, before) in run.jobs.iter().zip(&off.jobs) {
            let time = job.mean_us / before.mean_us;
            assert!(time < 0.9, "{} takes {time:.2} of its time with {:?}", job.name, run.settings);
        }
    }
}
