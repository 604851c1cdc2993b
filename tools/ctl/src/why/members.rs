//! One process that keeps the rest of its job waiting.

use rocecc_core::bench::quantile;
use rocecc_core::control::Condition;
use rocecc_core::units::{Bytes, Rate, Span};

use super::finding::{Finding, Place};
use super::traffic::{Direction, Traffic, Transfer, busy_share, goodput};
use crate::harm;
use crate::sample::micros;

/// A running process answers the daemon's heartbeat ten times as often.
const STOPPED_AFTER_S: f64 = 1.0;
/// A straggler's gaps are this many times the usual member's.
const LONGER_GAPS: f64 = 1.25;
/// Members that wait for the same one have gaps within this factor.
const ALIKE_GAPS: f64 = 1.1;
/// A job is hung once it has been quiet for so many of its usual gaps.
const HUNG_GAPS: u64 = 4;
/// Gaps are compared only if so many of them have been watched.
const LEAST_GAPS: u64 = 3;
/// A job that is idle for less of the time waits for the network, not for a member.
const LEAST_IDLE: f64 = 0.2;
/// Members do the same work if what they send is within this factor.
const SAME_WORK: f64 = 1.5;

/// The flows of one process on one device.
type Member<'a> = &'a [&'a Transfer<'a>];

fn members<'a>(job: &'a [&'a Transfer<'a>]) -> Vec<Member<'a>> {
    job.chunk_by(|a, b| (a.flow.device, a.flow.process) == (b.flow.device, b.flow.process))
        .collect()
}

/// All of the job waits for a member.
fn finding(
    traffic: &Traffic<'_>,
    job: Member<'_>,
    member: Member<'_>,
    seen: String,
    remedy: &str,
) -> Finding {
    Finding {
        ago_s: None,
        place: Place::Member,
        at: traffic.names([member[0].flow.device]),
        flows: job.len(),
        seen,
        culprits: Vec::new(),
        remedy: remedy.into(),
    }
}

fn process(member: Member<'_>) -> String {
    member[0].flow.pid.map_or("its process".into(), |pid| format!("process {pid}"))
}

/// Members that neither run nor move data, while others run.
pub fn stopped<'a>(traffic: &Traffic<'_>, job: &'a [&'a Transfer<'a>]) -> Vec<Finding> {
    let silence =
        |member: Member<'_>| member[0].flow.health.silent_s.filter(|&it| it >= STOPPED_AFTER_S);
    let members = members(job);
    // A program that links the library is also silent while it computes, but then all of it is.
    if members.len() > 1 && members.iter().all(|member| silence(member).is_some()) {
        return Vec::new();
    }
    let judge = |member: Member<'_>| {
        let seconds = silence(member)?;
        // The target of one-sided traffic has no need to run.
        let device = member[0].flow.device;
        let involves_it = |it: &&&Transfer<'_>| it.flow.device == device || it.peer == Some(device);
        let is_its_own = |it: &&&Transfer<'_>| {
            member.iter().any(|own| {
                std::ptr::eq(*own, **it) || own.flow.status.qpn == it.flow.status.peer_qpn
            })
        };
        job.iter()
            .filter(involves_it)
            .filter(is_its_own)
            .all(|it| it.rates.goodput == Rate::ZERO)
            .then(|| {
                let seen = format!(
                    "{} has not used the network for {seconds:.0} s, and does not answer \
                 its daemon",
                    process(member)
                );
                let remedy = "See there whether it is stopped, frozen, in a debugger or still \
                 computing";
                finding(traffic, job, member, seen, remedy)
            })
    };
    members.iter().copied().filter_map(judge).collect()
}

pub fn slow<'a>(traffic: &Traffic<'_>, job: &'a [&'a Transfer<'a>]) -> Vec<Finding> {
    let members = members(job);
    let mut findings = slow_links(traffic, job, &members);
    findings.extend(host_limited(traffic, job));
    findings
}

fn slow_links(traffic: &Traffic<'_>, job: Member<'_>, members: &[Member<'_>]) -> Vec<Finding> {
    let link_rate = |member: &Member<'_>| traffic.link_rate(member[0].flow.device);
    let usual =
        Rate::bps(quantile(&Vec::from_iter(members.iter().map(|it| link_rate(it).as_bps())), 0.5));
    let is_filled = |member: &&Member<'_>| {
        let flow = member[0].flow;
        Direction::BOTH.iter().any(|&way| traffic.load((flow.device, way), &flow.job).is_full())
    };
    let slow = members.iter().filter(|member| link_rate(member) < usual).filter(is_filled);
    let describe = |member: &Member<'_>| {
        let seen =
            format!("its link is full at {}, where the others have {usual}", link_rate(member));
        finding(traffic, job, member, seen, "Check that port's cable and its negotiated speed")
    };
    slow.map(describe).collect()
}

/// A member that does not post holds up the one that sends to it as well, which gets no
/// clear-to-send. So of the members that lag, it is one whose own receiver does not.
fn last_in_line<'a>(lagging: &[Member<'a>]) -> Vec<Member<'a>> {
    let is_lagging = |it: &Transfer<'_>| {
        let is_other_end = |other: &&Transfer<'_>| {
            it.peer == Some(other.flow.device) && it.flow.status.peer_qpn == other.flow.status.qpn
        };
        lagging.iter().any(|member| member.iter().any(is_other_end))
    };
    let sends_onward = |member: &Member<'_>| data(member).any(|it| !is_lagging(it));
    lagging.iter().copied().filter(sends_onward).collect()
}

fn data<'a>(member: Member<'a>) -> impl Iterator<Item = &'a Transfer<'a>> {
    member.iter().copied().filter(|it| !it.is_signalling && it.flow.status.sent_bytes > 0)
}

/// A member that still polls but posts no more, as when its GPU hangs. The others have sent what
/// they could without it, so it has sent least and has been quiet for longest.
pub fn hung<'a>(traffic: &Traffic<'_>, job: &'a [&'a Transfer<'a>]) -> Vec<Finding> {
    let members = members(job);
    let sent = |member: Member<'_>| data(member).map(|it| it.flow.status.sent_bytes).sum::<u64>();
    let quiet = |member: Member<'_>| data(member).map(|it| micros(it.flow.health.quiet_us)).min();
    let usual_gap = quantile(
        &Vec::from_iter(
            data(job).map(|it| it.flow.health.idle_squares_us2 / it.flow.health.idle_us.max(1.0)),
        ),
        0.5,
    );
    let (least, most) =
        (members.iter().map(|it| sent(it)).min(), members.iter().map(|it| sent(it)).max());
    let (Some(least), Some(most), Some(idle)) = (least, most, quiet(job)) else {
        return Vec::new();
    };
    let is_hung = goodput(job) == Rate::ZERO
        && idle >= micros(usual_gap) * HUNG_GAPS
        && job.iter().all(|it| it.peer.is_some() && !it.is_stalled());
    if !is_hung || least == most || most as f64 > least as f64 * SAME_WORK {
        return Vec::new();
    }
    let behind = Vec::from_iter(members.iter().copied().filter(|it| sent(it) == least));
    let named = last_in_line(&behind);
    let describe = |member: Member<'_>| {
        let seen = format!(
            "{} still runs, but has posted nothing for {:.1}, and has sent {:.1} \
                 less than the member that got furthest",
            process(member),
            quiet(member).unwrap_or(idle),
            Bytes::new(most - least)
        );
        let remedy = "Look there for a hung GPU (`nvidia-smi`, Xid errors in `dmesg`), and \
             take the process's stack";
        finding(traffic, job, member, seen, remedy)
    };
    // Members that differ by design do so in groups.
    named.iter().copied().filter(|_| named.len() == 1).map(describe).collect()
}

/// In a collective, the members that are ready send what they can and then wait, which cuts their
/// idle time in two. The one for whom they wait is idle in one piece.
///
/// The network alone can make a member late by one step of a ring, and a slow place by more. So
/// `beside_others`, one is named only if it is late by a third of the time that the job communicates for.
/// The usual member of a ring can get only a quarter ahead, so that is judged by the one furthest ahead.
pub fn late<'a>(
    traffic: &Traffic<'_>,
    job: &'a [&'a Transfer<'a>],
    beside_others: bool,
) -> Option<Finding> {
    let members = members(job);
    let gap = |member: Member<'_>| {
        data(member).filter(|it| it.rates.goodput > Rate::ZERO).map(|it| it.rates.idle_gap).min()
    };
    let gaps: Vec<(Span, Member<'_>)> =
        members.iter().map(|&member| Some((gap(member)?, member))).collect::<Option<_>>()?;
    let longest = gaps.iter().map(|it| it.0).max()?;
    let (mut lagging, mut others): (Vec<_>, Vec<_>) =
        gaps.into_iter().partition(|it| it.0.scale(ALIKE_GAPS) >= longest);
    others.sort_by_key(|(gap, _)| *gap);
    let &(usual, typical) = others.get(others.len() / 2)?;
    let ahead = if beside_others { others[0].0 } else { usual };
    // The member that sends to a late one can be idle for a step longer than that one is.
    let is_long = |gap: Span| gap > usual.scale(LONGER_GAPS) && gap * 2 > usual + longest;
    lagging.extend(others.extract_if(.., |it| is_long(it.0)));
    let [member] = last_in_line(&Vec::from_iter(lagging.iter().map(|it| it.1)))[..] else {
        return None;
    };
    let (own, busiest) = (gap(member)?, busy_share(job));
    let communication = own.scale(busiest / (1.0 - busiest).max(0.01));
    let one_step = 0.5 / (members.len() - 1) as f64;
    let explained = if beside_others { one_step.max(1.0 / 3.0) } else { one_step };
    let work = goodput(member) / goodput(typical);
    let is_straggler = members.len() >= 3
        && lagging.len() <= others.len().max(2)
        && own > ahead.scale(LONGER_GAPS)
        && own * LEAST_GAPS <= member[0].rates.elapsed.scale(1.0 - busy_share(member))
        && busy_share(member) <= 1.0 - LEAST_IDLE
        && own - ahead >= communication.scale(explained)
        && (1.0 / SAME_WORK..=SAME_WORK).contains(&work);
    is_straggler.then(|| {
        let seen = format!(
            "{} pauses for {own:.1} at a time, and the usual member for {usual:.1}",
            process(member)
        );
        let remedy =
            "Look at that member's GPU, CPU and input, which make it late for each collective";
        finding(traffic, job, member, seen, remedy)
    })
}

fn host_limited(traffic: &Traffic<'_>, job: Member<'_>) -> Option<Finding> {
    let condition = Condition::HostLimited;
    let limited: Vec<_> =
        job.iter().filter(|it| it.is_active() && it.flow.health.condition == condition).collect();
    limited.first()?;
    Some(Finding {
        ago_s: None,
        place: Place::OwnHost,
        at: traffic.names(limited.iter().map(|transfer| transfer.flow.device)),
        flows: limited.len(),
        seen: harm::cause(condition).into(),
        culprits: Vec::new(),
        remedy: harm::remedy(condition).into(),
    })
}
