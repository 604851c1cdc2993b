//! The `[[fault]]` tables: links that slow down, lose packets or fail.

use serde::Deserialize;

use super::document::within;
use super::{Fabric, Invalid, Topology};
use crate::fabric::{Damage, Fault, NodeId};
use rocecc_core::units::{Rate, Span, Time};

const MAX_FAULTS: usize = 4_096;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    link: [String; 2],
    #[serde(default)]
    at: Span,
    until: Option<Span>,
    rate: Option<Rate>,
    loss: Option<f64>,
    #[serde(default)]
    down: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Host(usize),
    Tor(usize),
    Spine(usize),
}

pub(super) fn check_all(tables: Vec<Keys>, fabric: &Fabric) -> Result<Vec<Fault>, Invalid> {
    if tables.len() > MAX_FAULTS {
        return Err(Invalid::new("fault", format!("allowed: up to {MAX_FAULTS} tables")));
    }
    let mut whole_spines = vec![true; switches(fabric).1];
    let check = |(index, keys): (usize, Keys)| {
        let fault = keys.check(fabric, &mut whole_spines);
        fault.map_err(|invalid| invalid.under(&format!("fault.{index}")))
    };
    tables.into_iter().enumerate().map(check).collect()
}

/// How many ToRs and spines there are.
fn switches(fabric: &Fabric) -> (usize, usize) {
    match fabric.topology {
        Topology::Star => (1, 0),
        Topology::Dumbbell => (2, 0),
        Topology::Clos { tors, spines } => (tors, spines),
    }
}

impl Keys {
    fn check(self, fabric: &Fabric, whole_spines: &mut [bool]) -> Result<Fault, Invalid> {
        let [a, b] = [Node::parse(&self.link[0], fabric)?, Node::parse(&self.link[1], fabric)?];
        let ends = [a.min(b), a.max(b)];
        let is_link = match ends {
            [Node::Host(host), Node::Tor(tor)] => fabric.edge_switch(host) == tor,
            [Node::Tor(0), Node::Tor(1)] => fabric.topology == Topology::Dumbbell,
            ends => matches!(ends, [Node::Tor(_), Node::Spine(_)]),
        };
        if !is_link {
            let [a, b] = &self.link;
            return Err(Invalid::new("link", format!("no link joins {a} and {b}")));
        }
        let damage = match (self.rate, self.loss, self.down) {
            (Some(rate), None, false) => {
                Damage::Rate(within("rate", rate, Rate::mbps(1.0)..=Rate::gbps(12_800.0))?)
            }
            (None, Some(loss), false) => Damage::Loss(within("loss", loss, 0.0..=1.0)?),
            (None, None, true) => Damage::Down,
            _ => return Err(Invalid::new("link", "give one of `rate`, `loss` and `down = true`")),
        };
        if damage == Damage::Down {
            if let Node::Spine(spine) = ends[1] {
                whole_spines[spine] = false;
            }
            if !(matches!(ends[1], Node::Spine(_)) && whole_spines.contains(&true)) {
                let message = "hosts would be cut off; only a trunk to a spine may go down, and \
                               one spine must keep all of its trunks";
                return Err(Invalid::new("down", message));
            }
        }
        let at = within("at", self.at, Span::ZERO..=Span::secs(86_400))?;
        let lasting = |until| within("until", until, at + Span::nanos(1)..=Span::secs(86_400));
        let until = self.until.map(lasting).transpose()?;
        let during = Time::ZERO + at..until.map_or(Time::NEVER, |until| Time::ZERO + until);
        Ok(Fault::new(ends.map(|node| node.id(fabric)), damage, during))
    }
}

impl Node {
    fn parse(name: &str, fabric: &Fabric) -> Result<Self, Invalid> {
        let (tors, spines) = switches(fabric);
        let kinds = [
            ("host", fabric.hosts, Self::Host as fn(usize) -> Self),
            ("tor", tors, Self::Tor),
            ("spine", spines, Self::Spine),
        ];
        let lower = name.trim().to_lowercase();
        let node = kinds.iter().find_map(|&(kind, count, node)| {
            lower.strip_prefix(kind)?.trim().parse().ok().filter(|&nth| nth < count).map(node)
        });
        node.ok_or_else(|| {
            let present = kinds.iter().filter(|kind| kind.1 > 0);
            let ranges: Vec<_> =
                present.map(|(kind, count, _)| format!("{kind}0 to {kind}{}", count - 1)).collect();
            Invalid::new("link", format!("there is no `{name}`; allowed: {}", ranges.join(", ")))
        })
    }

    fn id(self, fabric: &Fabric) -> NodeId {
        (match self {
            Self::Host(nth) => nth,
            Self::Tor(nth) => fabric.hosts + nth,
            Self::Spine(nth) => fabric.hosts + switches(fabric).0 + nth,
        }) as NodeId
    }
}
