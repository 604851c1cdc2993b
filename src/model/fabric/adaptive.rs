//! Switches that choose among equal paths by their own queues, as newer hardware does. They know
//! nothing of the switches further on.

use super::{Fabric, Header, NodeId, PortId};
use rocecc_core::keyword_enum;
use rocecc_core::units::{Span, Time};
use std::collections::HashMap;

keyword_enum! {
    /// How a switch chooses among equal paths for data.
    #[derive(Default)]
    pub enum Routing {
        /// By a hash of the addresses and ports.
        #[default]
        Ecmp = "ecmp",
        /// The least busy, whenever a flow has been silent for a round trip.
        Flowlet = "flowlet",
        /// The least busy, for every packet.
        Packet = "packet",
    }
}

pub(super) struct Adaptive {
    /// A flow keeps its port unless it has been silent for longer.
    gap: Option<Span>,
    flowlets: HashMap<(NodeId, u64), (PortId, Time)>,
}

impl<P> Fabric<P> {
    /// `base_rtt` is the silence that ends a flowlet.
    pub fn set_routing(&mut self, routing: Routing, base_rtt: Span) {
        let gap = (routing == Routing::Flowlet).then_some(base_rtt);
        let adaptive = || Box::new(Adaptive { gap, flowlets: HashMap::new() });
        self.adaptive = (routing != Routing::Ecmp).then(adaptive);
    }

    /// `None` where there is no choice.
    #[inline(never)]
    pub(super) fn adapt(&mut self, switch: NodeId, header: &Header, now: Time) -> Option<PortId> {
        let (adaptive, choices) =
            (self.adaptive.as_mut()?, self.routes.choices(switch, header.tuple.dst));
        let busyness = |&port: &PortId| {
            let port = &self.ports[port as usize];
            (port.stats.queue.bytes, port.free_at)
        };
        let least_busy = || choices.iter().copied().min_by_key(busyness);
        let Some(gap) = adaptive.gap.filter(|_| !choices.is_empty()) else {
            return least_busy();
        };
        let flowlet = adaptive.flowlets.get(&(switch, header.flow()));
        let kept =
            flowlet.filter(|(port, seen_at)| now - *seen_at <= gap && choices.contains(port));
        let port = kept.map(|&(port, _)| port).or_else(least_busy)?;
        adaptive.flowlets.insert((switch, header.flow()), (port, now));
        Some(port)
    }
}
