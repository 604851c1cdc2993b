//! What to tell an operator about a flow that is coming to harm.

use rocecc_core::control::Condition;

pub fn cause(condition: Condition) -> &'static str {
    match condition {
        Condition::Stalled => "nothing that it has posted is acknowledged",
        Condition::Starved => "it gives way to a queue that other traffic keeps full",
        Condition::Competing => "its cuts did not shorten the queue, so it pushes for its share",
        Condition::HostLimited => "the path is free, but its program polls too late to fill it",
        _ => "nothing is known to be wrong",
    }
}

pub fn remedy(condition: Condition) -> &'static str {
    match condition {
        Condition::Stalled => {
            "Run `rocecc why JOB --hosts HOSTS`, which tells a dead peer from a dead link"
        }
        Condition::Starved => {
            "Run `rocecc set --cc swift`, which by default competes for a share, or pace the other \
             traffic too"
        }
        Condition::Competing => {
            "Find who else sends to that peer, and start it under `rocecc run` or give it another \
             class. Until then the queue stays long"
        }
        _ => "Give the thread that polls for completions a CPU of its own, near the NIC",
    }
}
