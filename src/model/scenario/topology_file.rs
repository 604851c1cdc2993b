//! Topology files of the HPCC simulator and its descendants: a line of counts, the ids of the
//! switches, then `a b rate delay error_rate` for each link.

use std::collections::HashSet;

use super::Error;
use super::rows::{Row, rows};
use crate::fabric::{Cable, MAX_NODES, NodeId, Topology};
use rocecc_core::units::{Rate, Span};

pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LINKS: usize = 1 << 17;
const HEADERS: &str = "the first line is `nodes switches links`, ns3-datacenter's `nodes switches \
    tors links` (with or without two rates), or SimAI's `nodes gpus_per_server nvswitches switches \
    links gpu_type`";

pub struct TopologyFile {
    pub topology: Topology,
    /// SimAI's switches inside servers.
    pub nvswitches: HashSet<NodeId>,
    pub gpus_per_server: usize,
    pub warning: Option<String>,
}

struct Counts {
    nodes: usize,
    /// NVSwitches included, which are listed first.
    switches: usize,
    nvswitches: usize,
    gpus_per_server: usize,
    links: usize,
}

/// As in the HPCC simulator, whatever follows the counted links is ignored.
pub fn parse(name: &str, text: &str) -> Result<TopologyFile, Error> {
    let mut rows = rows(name, text).skip_while(Row::is_prose);
    let empty = || Error::new(name, format!("the file is empty of numbers; {HEADERS}"));
    let header = rows.next().ok_or_else(empty)?;
    let Counts { nodes, switches, nvswitches, gpus_per_server, links } = counts(header.clone())?;
    let truncated = |what: &str, announced: usize, found: usize| {
        header.error(format!(
            "the file is truncated: it announces {announced} {what} and holds {found}"
        ))
    };

    let mut topology = Topology { is_switch: vec![false; nodes], links: Vec::new() };
    let mut listed = Vec::new();
    while listed.len() < switches {
        let mut row = rows.next().ok_or_else(|| truncated("switches", switches, listed.len()))?;
        while row.peek().is_some() {
            if listed.len() == switches {
                return Err(row.error(format!("more than the {switches} switches announced")));
            }
            let id = row.field("a switch's id", 0..=nodes - 1)?;
            if std::mem::replace(&mut topology.is_switch[id], true) {
                return Err(row.error(format!("switch {id} is listed twice")));
            }
            listed.push(id as NodeId);
        }
    }
    let mut rows = rows.skip_while(Row::is_prose);
    for row in rows.by_ref().take(links) {
        add_link(&mut topology, row)?;
    }
    if topology.links.len() < links {
        return Err(truncated("links", links, topology.links.len()));
    }
    let nvswitches = listed.into_iter().take(nvswitches).collect();
    Ok(TopologyFile {
        topology,
        nvswitches,
        gpus_per_server,
        warning: header.surplus("links", links, rows),
    })
}

/// The number of fields, and whether the last is a GPU's name, tell the forms apart.
fn counts(mut header: Row<'_>) -> Result<Counts, Error> {
    let (is_simai, has_tors) = match header.remaining().collect::<Vec<_>>()[..] {
        [_, _, _] => (false, false),
        [_, _, _, _, _, gpu] if gpu.parse::<f64>().is_err() && gpu.parse::<Rate>().is_err() => {
            (true, false)
        }
        [_, _, _, _] | [_, _, _, _, _, _] => (false, true),
        _ => return Err(header.error(HEADERS)),
    };
    let nodes = header.field("the number of nodes", 2..=MAX_NODES)?;
    let (mut nvswitches, mut gpus_per_server) = (0, 1);
    if is_simai {
        gpus_per_server = header.field("the number of GPUs in a server", 1..=nodes)?;
        nvswitches = header.field("the number of NVSwitches", 0..=nodes - 2)?;
    }
    let others = header.field("the number of switches", 0..=nodes - 2 - nvswitches)?;
    if has_tors {
        header.field("the number of ToRs, the third of four counts,", 0..=others)?;
    }
    let links = header.field("the number of links", 1..=MAX_LINKS)?;
    Ok(Counts { nodes, switches: nvswitches + others, nvswitches, gpus_per_server, links })
}

fn add_link(topology: &mut Topology, mut row: Row<'_>) -> Result<(), Error> {
    let ids = 0..=topology.nodes() - 1;
    let a = row.field("the first node", ids.clone())?;
    let b = row.field("the second node", ids)?;
    let cable = Cable {
        rate: row.rate("the rate", Rate::mbps(1.0)..=Rate::gbps(12_800.0))?,
        delay: row.span("the delay", Span::ZERO..=Span::secs(1))?,
        loss: row.field("the error rate", 0.0..=0.5)?,
    };
    row.end("a link is `a b rate delay error_rate`")?;
    if a == b {
        return Err(row.error(format!("the link joins node {a} to itself")));
    }
    topology.connect(a, b, cable);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str =
        "2 3\n0 2 25Gbps 1us 0\n1 3 25000000000.0 1000ns 0\n2 3 100 Gbps 0.005 ms 0.0\n";

    #[test]
    fn every_projects_first_line_gives_the_same_fabric() {
        let [access, trunk] = [(25.0, 1), (100.0, 5)]
            .map(|(gbps, micros)| Cable::new(Rate::gbps(gbps), Span::micros(micros)));
        for (header, nvswitches) in [
            ("4 2 3", 0),
            ("4 2 1 3", 0),
            ("4 2 2 3 25000000000 100Gbps", 0),
            ("4 1 1 1 3 H100", 1),
        ] {
            let file = parse("t", &format!("{header}\n{BODY}")).unwrap();
            assert_eq!(file.topology, Topology::dumbbell(2, access, trunk), "{header}");
            assert_eq!((file.nvswitches.len(), file.warning), (nvswitches, None));
        }
        let unknown = parse("t", &format!("4 2 3 1 1\n{BODY}")).err().unwrap();
        assert!(unknown.message.contains("`nodes switches links`"), "{unknown}");
    }

    #[test]
    fn links_beyond_the_count_are_counted() {
        let file = parse("t", &format!("4 2 2\n{BODY}\nsrc dst rate\n")).unwrap();
        assert_eq!(file.topology.links.len(), 2);
        assert!(file.warning.unwrap().contains("announces 2 links and lists 3; the last 1"));
    }
}
