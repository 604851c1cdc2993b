//! Topology files of the HPCC simulator: `nodes switches links`, the ids of the switches, then
//! `a b rate delay error_rate` for each link.

use rocecc::fabric::{Cable, MAX_NODES, Topology};
use rocecc::scenario::Error;
use rocecc::scenario::flows::{Row, rows};
use rocecc::units::{Rate, Span};

const MAX_LINKS: usize = 1 << 17;

/// As in the HPCC simulator, whatever follows the counted links is ignored.
pub fn parse(name: &str, text: &str) -> Result<Topology, Error> {
    let mut rows = rows(name, text);
    let empty = || Error::new(name, "the file is empty; it starts with `nodes switches links`");
    let mut header = rows.next().ok_or_else(empty)?;
    let nodes = header.field("the number of nodes", 2..=MAX_NODES)?;
    let switches = header.field("the number of switches", 0..=nodes - 2)?;
    let links = header.field("the number of links", 1..=MAX_LINKS)?;
    header.end("the first line is `nodes switches links`")?;
    let truncated = |what: &str, announced: usize, found: usize| {
        header.error(format!(
            "the file is truncated: it announces {announced} {what} and holds {found}"
        ))
    };

    let mut topology = Topology { is_switch: vec![false; nodes], links: Vec::new() };
    let mut found = 0;
    while found < switches {
        let mut row = rows.next().ok_or_else(|| truncated("switches", switches, found))?;
        while let Some(word) = row.word() {
            found += 1;
            if found > switches {
                return Err(row.error(format!("more than the {switches} switches announced")));
            }
            add_switch(&mut topology, word).map_err(|problem| row.error(problem))?;
        }
    }
    for row in rows.take(links) {
        add_link(&mut topology, row)?;
    }
    if topology.links.len() < links {
        return Err(truncated("links", links, topology.links.len()));
    }
    Ok(topology)
}

fn add_switch(topology: &mut Topology, word: &str) -> Result<(), String> {
    let last = topology.nodes() - 1;
    match word.parse().ok().and_then(|id: usize| topology.is_switch.get_mut(id)) {
        None => Err(format!("a switch's id is {word:?}; allowed: a number from 0 to {last}")),
        Some(true) => Err(format!("switch {word} is listed twice")),
        Some(is_switch) => {
            *is_switch = true;
            Ok(())
        }
    }
}

fn add_link(topology: &mut Topology, mut row: Row<'_>) -> Result<(), Error> {
    let ids = 0..=topology.nodes() - 1;
    let a = row.field("the first node", ids.clone())?;
    let b = row.field("the second node", ids)?;
    let cable = Cable {
        rate: row.field("the rate", Rate::mbps(1.0)..=Rate::gbps(12_800.0))?,
        delay: row.field("the delay", Span::ZERO..=Span::secs(1))?,
        loss: row.field("the error rate", 0.0..=0.5)?,
    };
    row.end("a link is `a b rate delay error_rate`")?;
    if a == b {
        return Err(row.error(format!("the link joins node {a} to itself")));
    }
    topology.connect(a, b, cable);
    Ok(())
}
