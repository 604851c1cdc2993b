use super::*;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;

fn meetings(ranks: usize) -> Vec<Meeting> {
    let mut listener = Some(TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.as_ref().unwrap().local_addr().unwrap().port();
    let meeting = |rank| Meeting {
        rank,
        ranks,
        master: "127.0.0.1".into(),
        port,
        listener: listener.take(),
        token: "ours".into(),
        place: format!("host{rank}"),
        settings: [("--iters".into(), "20".into())].into(),
        timeout: Duration::from_secs(20),
    };
    (0..ranks).map(meeting).collect()
}

/// What each rank returns, or its error.
fn run(
    meetings: Vec<Meeting>,
    work: impl Fn(Group) -> Result<String, Error> + Sync,
) -> Vec<String> {
    thread::scope(|scope| {
        let attend = |meeting| scope.spawn(|| Group::meet(meeting).and_then(&work));
        let ranks: Vec<_> = meetings.into_iter().map(attend).collect();
        let outcome = |rank: thread::ScopedJoinHandle<Result<_, Error>>| match rank.join() {
            Ok(result) => result.unwrap_or_else(|error| error.to_string()),
            Err(_) => "panicked".into(),
        };
        ranks.into_iter().map(outcome).collect()
    })
}

#[test]
fn groups_and_subgroups_exchange_values() {
    let outcomes = run(meetings(3), |mut all| {
        let mut swapped = vec![];
        if let Some(mut pair) = all.subgroup("pair", &[2, 0]) {
            swapped = pair.exchange(&[(1 - pair.rank(), all.rank())])?;
        }
        Ok(format!("{:?} {swapped:?}", all.all_gather(&(10 * all.rank()))?))
    });
    assert_eq!(outcomes, ["[0, 10, 20] [2]", "[0, 10, 20] []", "[0, 10, 20] [0]"]);
}

#[test]
fn strangers_are_refused_and_the_job_goes_on() {
    let mut all = meetings(2);
    let second = all.pop().unwrap();
    let port = second.port;
    thread::scope(|scope| {
        let first = scope.spawn(|| run(all, |mut group| Ok(format!("{:?}", group.barrier()))));
        let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
        TcpStream::connect(("127.0.0.1", port))
            .unwrap()
            .write_all(b"GET / HTTP/1.0\r\n\r\n")
            .unwrap();
        let stranger = Meeting { port, token: "theirs".into(), ..meetings(2).remove(1) };
        let refusal = Group::meet(stranger).err().unwrap();
        assert!(refusal.to_string().contains("belongs to another job"), "{refusal}");
        Group::meet(second).unwrap().barrier().unwrap();
        assert_eq!(first.join().unwrap(), ["Ok(())"]);
    });
}

#[test]
fn every_rank_hears_of_missing_ranks_and_of_differences() {
    let mut some = meetings(4);
    some.retain(|meeting| meeting.rank % 2 == 0);
    some[0].timeout = Duration::from_secs(1);
    for outcome in run(some, |_| Ok("met".into())) {
        assert!(outcome.starts_with("missing ranks: 1, 3 (of 4)"), "{outcome}");
    }
    let mut unlike = meetings(3);
    unlike[2].settings.insert("--iters".into(), "5".into());
    for outcome in run(unlike, |_| Ok("met".into())) {
        assert!(
            outcome.contains("--iters: rank 2 (host2) has 5, but rank 0 (host0) has 20"),
            "{outcome}"
        );
    }
}

#[test]
fn a_rank_that_dies_is_named_by_all() {
    let outcomes = run(meetings(3), |mut group| {
        assert!(group.rank() != 1, "rank 1 dies");
        group.barrier().map(|()| "passed".into())
    });
    assert_eq!(outcomes, ["rank 1 (host1) has died", "panicked", "rank 1 (host1) has died"]);
}
