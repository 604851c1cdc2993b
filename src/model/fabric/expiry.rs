//! Packets whose hop limit ends on their way, and the switches' answers, which are limited as Linux's are.

use super::{Fabric, NodeId, Tuple};
use rand::Rng;
use rocecc_core::units::{Span, Time};
use std::collections::HashMap;

/// The burst and the answers a second: to one host, and to all of them together.
const TO_A_HOST: (u64, u64) = (6, 1);
const TO_ALL: (u64, u64) = (50, 1_000);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Answered(NodeId),
    /// It was lost before that switch, or the switch has answered too many.
    Unanswered,
}

pub struct IcmpLimits {
    /// A second of the switches' CPUs, in the fabric's time.
    second: Span,
    /// By switch and host: when the answers so far are paid for.
    paid_at: HashMap<(NodeId, Option<NodeId>), Time>,
    pub refused: u64,
}

impl IcmpLimits {
    pub fn new(dilation: f64) -> Self {
        Self { second: Span::secs(1).scale(dilation.recip()), paid_at: HashMap::new(), refused: 0 }
    }

    fn allow(&mut self, switch: NodeId, host: NodeId, now: Time) -> bool {
        let is_allowed =
            [(None, TO_ALL), (Some(host), TO_A_HOST)].into_iter().all(|(to, (burst, rate))| {
                let (paid_at, cost) =
                    (self.paid_at.entry((switch, to)).or_default(), self.second / rate);
                (*paid_at <= now + cost * (burst - 1))
                    .then(|| *paid_at = (*paid_at).max(now) + cost)
                    .is_some()
            });
        self.refused += u64::from(!is_allowed);
        is_allowed
    }
}

impl<P> Fabric<P> {
    /// `None` if the packet has hops enough to arrive, and is to be sent as usual.
    pub fn expire(
        &mut self,
        tuple: &Tuple,
        hop_limit: u8,
        limits: &mut IcmpLimits,
        now: Time,
    ) -> Option<Expiry> {
        let path = self.routes.path(tuple)?;
        let crossed =
            path.ports.get(..hop_limit.into()).filter(|it| it.len() < path.ports.len())?;
        let switch = self.routes.peer(*crossed.last()?);
        // The answer comes back over the same links.
        let delivered: f64 =
            crossed.iter().map(|&port| (1.0 - self.ports[port as usize].loss).powi(2)).product();
        let is_answered =
            self.rng.random::<f64>() < delivered && limits.allow(switch, tuple.src, now);
        Some(if is_answered { Expiry::Answered(switch) } else { Expiry::Unanswered })
    }
}
