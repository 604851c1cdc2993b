//! What an operator looks through: `rocecc doctor`, `top`, `why` and the dashboard.

mod dashboard;
mod doctor;
mod top;
mod why;

use std::time::Duration;

use rocecc_client::{admin, run_dir};

use crate::harness::{Background, Lab, eventually};

/// Slow, so that a second of traffic is cheap.
const FABRIC: &str = "--set fabric.link_rate=4Mbps --set fabric.mtu=1024";
const LINK_BPS: f64 = 4e6;

/// Hosts 0 to 2 send to host 3 for 25 s, or until the test ends. Returns once all of them do.
fn start_incast(lab: &Lab) -> Background {
    let scenario = "[fabric]\nhosts = 4\nlink_rate = '4Mbps'\nlink_delay = '1ms'\nmtu = 1024\n\
        [[job]]\nname = 'incast'\nkind = 'incast'\nfrom = [0, 1, 2]\nto = 3\nsize = '4MiB'\n";
    std::fs::write(lab.file("incast.toml"), scenario).unwrap();
    // A queue here outlasts the usual timeout, and a quarter of the link would carry duplicates.
    let mut job = lab.spawn(
        "exec rocecc-allreduce --qp-timeout 19 --scenario $SCRATCH/incast.toml --devices rxe0,rxe1,rxe2,rxe3",
    );
    let sends = |host| {
        let jobs = admin::status(&run_dir(), &format!("rxe{host}")).unwrap().jobs;
        let mut flows = jobs.iter().flat_map(|job| &job.flows);
        flows.any(|flow| flow.acked_bytes > 32 << 10)
    };
    eventually("the incast runs", Duration::from_secs(60), || {
        assert!(job.is_running(), "{}", job.stderr());
        (0..3).all(sends)
    });
    job
}
