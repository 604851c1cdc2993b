//! The communicator as a library, with a thread for each rank.

use super::assert_says;
use crate::harness::Lab;
use rocecc::communicator::{Communicator, Error, Event, Group, Meeting, Message, Options};
use rocecc_client::clock::Clock;
use rocecc_client::verbs::{Buffer, Device, GidPreference, Sysfs};
use rocecc_client::{admin, run_dir};
use rocecc_core::collective::Operation;
use rocecc_core::units::Time;
use std::net::TcpListener;
use std::time::Duration;

fn on_ranks<T: Send>(
    ranks: usize,
    work: impl Fn(Communicator) -> Result<T, Error> + Sync,
) -> Vec<Result<T, Error>> {
    let mut listener = Some(TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.as_ref().unwrap().local_addr().unwrap().port();
    let run = |meeting: Meeting| {
        let port = Sysfs::from_env().port(&format!("rxe{}", meeting.rank), 1).unwrap();
        let device = Device::open(&port, &GidPreference::default())?;
        let options = Options { clock: Some(Clock::REAL), ..Options::default() };
        work(Communicator::connect(Group::meet(meeting)?, &device, options)?)
    };
    std::thread::scope(|scope| {
        let start = |rank| {
            let (listener, master) = (listener.take(), "127.0.0.1".into());
            let meeting =
                Meeting { rank, ranks, port, listener, master, ..Meeting::from_env().unwrap() };
            scope.spawn(|| run(meeting))
        };
        let threads: Vec<_> = (0..ranks).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "slow"]
fn why_names_the_rank_that_is_late_for_every_collective() {
    let lab = Lab::up("--set fabric.hosts=3");
    let why_when_rank_1_computes_for = |millis| {
        let job = rocecc_client::job_name();
        let mut why = lab.spawn(&format!("sleep 1; rocecc why '{job}' -d 2"));
        let outcomes = on_ranks(3, |mut communicator| {
            let compute = if communicator.rank() == 1 { millis } else { 100 };
            for _ in 0..4_000 / millis {
                std::thread::sleep(Duration::from_millis(compute));
                communicator.allreduce_slice(&mut [1u32; 12_000], Operation::Sum)?;
            }
            communicator.close()
        });
        outcomes.into_iter().for_each(Result::unwrap);
        why.wait().ok()
    };
    assert_says(&why_when_rank_1_computes_for(200), &["for its member on rxe1:", "pauses for"]);
    assert_says(&why_when_rank_1_computes_for(100), &["The network is not at fault: its flows"]);
}

#[test]
fn calls_of_changing_size_follow_each_other_while_ranks_lag() {
    let _lab = Lab::up("--set fabric.hosts=3");
    let outcomes = on_ranks(3, |mut communicator| {
        let rank = communicator.rank();
        for (call, count) in [1, 0, 700, 3, 20_001, 5, 5, 30_000, 25_000, 2].into_iter().enumerate()
        {
            if call % 3 == rank {
                std::thread::sleep(Duration::from_millis(50));
            }
            let mut values: Vec<u32> =
                (0..count).map(|at| at * (rank as u32 + 1) + call as u32).collect();
            communicator.allreduce_slice(&mut values, Operation::Sum)?;
            assert!(
                values.into_iter().eq((0..count).map(|at| 6 * at + 3 * call as u32)),
                "call {call}"
            );
        }
        communicator.close()
    });
    outcomes.into_iter().for_each(Result::unwrap);
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    let _lab = Lab::up("--no-daemons");
    for outcome in on_ranks(2, |mut communicator| {
        let count = 4 + communicator.rank();
        communicator.allreduce_slice(&mut vec![1f32; count], Operation::Sum)
    }) {
        assert_says(
            &outcome.unwrap_err().to_string(),
            &["another count, type, operation or buffer"],
        );
    }
}

#[test]
fn a_lone_flow_that_is_polled_late_is_not_taken_for_congested() {
    const SIZE: usize = 512 << 10;
    let lab = Lab::up("--cc swift --set fabric.hosts=2");
    let flow = || admin::status(&run_dir(), "rxe0").unwrap().jobs.remove(0).flows.remove(0);
    let outcomes = on_ranks(2, |mut communicator| {
        let (buffer, peer) = (Buffer::new(communicator.device(), SIZE)?, 1 - communicator.rank());
        let to = communicator.group().exchange(&[(peer, buffer.remote())])?[0];
        let mut windows = Vec::new();
        for (id, late_rtts) in [(0, 0.0), (1, 5.0)] {
            if peer == 1 {
                let pause = Duration::from_secs_f64(late_rtts * flow().rtt_us.unwrap_or(0.0) / 1e6);
                communicator.send(Message {
                    peer: 1,
                    path: None,
                    from: &buffer,
                    range: 0..SIZE,
                    to,
                    tag: 0,
                    id,
                })?;
                let deadline = if pause.is_zero() { Time::NEVER } else { Time::ZERO };
                while communicator.wait(deadline)? != Some(Event::Sent { id }) {
                    std::thread::sleep(pause);
                }
                windows.push(flow().window_bytes.unwrap() as f64);
            }
            communicator.group().barrier()?;
        }
        communicator.close().map(|()| windows)
    });
    let [prompt, late] = outcomes[0].as_ref().unwrap()[..] else { panic!("two windows") };
    assert!(late >= 0.9 * prompt, "the window fell from {prompt} to {late}");
    assert!(lab.metric(0, "rocecc_late_rtt_samples_total", &[]) > 0.0);
    assert_eq!(lab.counter("/retransmits"), 0.0);
}
