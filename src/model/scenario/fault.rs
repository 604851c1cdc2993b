//! The `[[fault]]` tables: links that slow down, lose packets or fail.

use std::collections::HashSet;

use serde::Deserialize;

use super::document::within;
use super::{Clos, Fabric, Invalid, Topology};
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
    Core(usize),
    /// Of a topology file, by its place in the wiring.
    Listed(usize),
}

pub(super) fn check_all(tables: Vec<Keys>, fabric: &Fabric) -> Result<Vec<Fault>, Invalid> {
    if tables.len() > MAX_FAULTS {
        return Err(Invalid::new("fault", format!("allowed: up to {MAX_FAULTS} tables")));
    }
    if tables.is_empty() {
        return Ok(Vec::new());
    }
    let links = fabric.wiring().links.into_iter();
    let links = links.map(|link| link.ends).flat_map(|[a, b]| [[a, b], [b, a]]).collect();
    let mut whole_planes = vec![true; tiers(fabric).spines];
    let check = |(index, keys): (usize, Keys)| {
        let fault = keys.check(fabric, &links, &mut whole_planes);
        fault.map_err(|invalid| invalid.under(&format!("fault.{index}")))
    };
    tables.into_iter().enumerate().map(check).collect()
}

fn tiers(fabric: &Fabric) -> Clos {
    let only = |tors| Clos { tors, spines: 0, pods: 1, cores: 0, rails: 1 };
    match fabric.topology {
        Topology::Star => only(1),
        Topology::Dumbbell => only(2),
        Topology::Clos(clos) => clos,
        Topology::Listed(_) => only(0),
    }
}

impl Keys {
    /// A plane is the n-th spine of every pod, and the cores that join them.
    fn check(
        self,
        fabric: &Fabric,
        links: &HashSet<[NodeId; 2]>,
        whole_planes: &mut [bool],
    ) -> Result<Fault, Invalid> {
        let [a, b] = [Node::parse(&self.link[0], fabric)?, Node::parse(&self.link[1], fabric)?];
        let ends = [a.min(b), a.max(b)];
        if !links.contains(&ends.map(|node| node.id(fabric))) {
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
            let plane = ends.iter().find_map(|end| match end {
                Node::Spine(spine) => Some(spine % whole_planes.len()),
                _ => None,
            });
            plane.into_iter().for_each(|plane| whole_planes[plane] = false);
            if plane.is_none() || !whole_planes.contains(&true) {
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
        let lower = name.trim().to_lowercase();
        if let Topology::Listed(listed) = &fabric.topology {
            let number = lower.strip_prefix("node").and_then(|number| number.trim().parse().ok());
            let place = listed.numbers.iter().position(|&it| Some(it) == number);
            let message = format!("there is no `{name}`; name the file's nodes as in `node12`");
            return place.map(Self::Listed).ok_or_else(|| Invalid::new("link", message));
        }
        let Clos { tors, spines, pods, cores, .. } = tiers(fabric);
        let kinds = [
            ("host", fabric.hosts, Self::Host as fn(usize) -> Self),
            ("tor", tors, Self::Tor),
            ("spine", spines * pods, Self::Spine),
            ("core", spines * cores, Self::Core),
        ];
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
        let Clos { tors, spines, pods, .. } = tiers(fabric);
        (match self {
            Self::Host(nth) | Self::Listed(nth) => nth,
            Self::Tor(nth) => fabric.hosts + nth,
            Self::Spine(nth) => fabric.hosts + tors + nth,
            Self::Core(nth) => fabric.hosts + tors + spines * pods + nth,
        }) as NodeId
    }
}
