//! Placing blocks on servers so that the slowest finishes as early as it can.

use std::cmp::Reverse;

/// How many seconds a server takes over so many parameters.
pub(super) type Time<'a> = &'a dyn Fn(usize, usize) -> f64;

pub(super) fn loads(sizes: &[usize], owners: &[usize], servers: usize) -> Vec<usize> {
    let mut loads = vec![0; servers];
    sizes.iter().zip(owners).for_each(|(size, &server)| loads[server] += size);
    loads
}

/// The slowest server, and its time.
pub(super) fn slowest(loads: &[usize], time: Time<'_>) -> (usize, f64) {
    let times = loads.iter().enumerate().map(|(server, &load)| (server, time(server, load)));
    times.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
}

/// Each server first gets one of the smallest blocks, so that it can always be timed. The others
/// go largest first, each to the server that would finish it soonest.
pub(super) fn afresh(sizes: &[usize], servers: usize, time: Time<'_>) -> Vec<usize> {
    let mut order: Vec<_> = (0..sizes.len()).collect();
    order.sort_by_key(|&block| Reverse(sizes[block]));
    order.rotate_right(servers);
    let (mut owners, mut loads) = (vec![0; sizes.len()], vec![0; servers]);
    for (turn, block) in order.into_iter().enumerate() {
        let finish = |server: &usize| time(*server, loads[*server] + sizes[block]);
        let soonest = (0..servers).min_by(|a, b| finish(a).total_cmp(&finish(b)));
        owners[block] = soonest.filter(|_| turn >= servers).unwrap_or(turn);
        loads[owners[block]] += sizes[block];
    }
    relieved(sizes, owners, servers, time)
}

/// Moves blocks off the slowest server, one at a time, while that helps.
pub(super) fn relieved(
    sizes: &[usize],
    mut owners: Vec<usize>,
    servers: usize,
    time: Time<'_>,
) -> Vec<usize> {
    let mut loads = loads(sizes, &owners, servers);
    for _ in 0..2 * sizes.len() {
        let (from, now) = slowest(&loads, time);
        let movable =
            (0..sizes.len()).filter(|&block| owners[block] == from && sizes[block] < loads[from]);
        let best = movable
            .flat_map(|block| (0..servers).map(move |to| (block, to)))
            .map(|(block, to)| {
                let both =
                    time(from, loads[from] - sizes[block]).max(time(to, loads[to] + sizes[block]));
                (both, block, to)
            })
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let Some((_, block, to)) = best.filter(|(then, ..)| *then < now) else {
            break;
        };
        owners[block] = to;
        loads[from] -= sizes[block];
        loads[to] += sizes[block];
    }
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_capacity() {
        let sizes = [1; 90];
        let linear = |server: usize, load: usize| [1.0, 2.0][server] * load as f64;
        let square = |server: usize, load: usize| [1.0, 4.0][server] * (load * load) as f64;
        let even: Vec<_> = (0..90).map(|block| block % 2).collect();
        for time in [&linear as Time<'_>, &square] {
            assert_eq!(loads(&sizes, &afresh(&sizes, 2, time), 2), [60, 30]);
            let owners = relieved(&sizes, even.clone(), 2, time);
            assert_eq!(loads(&sizes, &owners, 2), [60, 30]);
            assert_eq!(owners.iter().zip(&even).filter(|(a, b)| a != b).count(), 15);
        }
    }

    #[test]
    fn even_a_useless_server_keeps_a_block() {
        let sizes = [5, 1, 9, 2];
        let time = |server: usize, load: usize| [1.0, 1000.0][server] * load as f64;
        assert_eq!(loads(&sizes, &afresh(&sizes, 2, &time), 2), [16, 1]);
    }
}
