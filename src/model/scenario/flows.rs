//! Flow files of the HPCC simulator: a count, then `src dst priority port bytes start_seconds`.
//! ConWeave's have no port.

use std::path::Path;

use super::Error;
use super::document::read_text;
pub use super::rows::{Row, rows};
use rocecc_core::units::{Bytes, Span};

pub const MAX_FLOWS: usize = 20_000_000;
pub const MAX_SIZE: Bytes = Bytes::mib(1 << 20);
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_START_SECONDS: f64 = 86_400.0;
/// For lines that name none: the one by which the HPCC simulator's scripts select flows.
const USUAL_PORT: u16 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub src: usize,
    pub dst: usize,
    pub priority: u8,
    pub port: u16,
    pub size: Bytes,
    pub start: Span,
}

/// Reads the flows of a file whose nodes are numbered below `nodes`.
pub fn read(path: &Path, nodes: usize) -> Result<Vec<Flow>, Error> {
    Ok(read_with_warning(path, nodes)?.0)
}

/// [`read`], and a warning if the file lists more flows than it announces.
pub fn read_with_warning(path: &Path, nodes: usize) -> Result<(Vec<Flow>, Option<String>), Error> {
    parse_with_warning(&path.display().to_string(), &read_text(path, MAX_FILE_BYTES)?, nodes)
}

/// Returns the flows in order of their start. As in the HPCC simulator, whatever follows the
/// counted records is ignored: its own samples end in prose.
pub fn parse(name: &str, text: &str, nodes: usize) -> Result<Vec<Flow>, Error> {
    Ok(parse_with_warning(name, text, nodes)?.0)
}

fn parse_with_warning(
    name: &str,
    text: &str,
    nodes: usize,
) -> Result<(Vec<Flow>, Option<String>), Error> {
    let mut rows = rows(name, text).skip_while(Row::is_prose);
    let mut header = rows.next().ok_or_else(|| {
        Error::new(name, "the file is empty of numbers; it starts with the number of flows")
    })?;
    let count = header.field("the number of flows", 0..=MAX_FLOWS)?;
    header.end("the first line holds only the number of flows")?;
    if count == 0 {
        return Err(header.error(
            "the file announces no flows. SimAI and ASTRA-sim draw theirs from a workload, which is \
             not read here: list them as `src dst priority port bytes start_seconds`",
        ));
    }
    let mut rows = rows.skip_while(Row::is_prose).peekable();
    let has_port = !rows.peek().is_some_and(lacks_port);
    let records = rows.by_ref().take(count).map(|row| flow(row, nodes, has_port));
    let mut flows = records.collect::<Result<Vec<_>, _>>()?;
    if flows.len() < count {
        let found = flows.len();
        return Err(header.error(format!(
            "the file is truncated: it announces {count} flows and holds {found}"
        )));
    }
    flows.sort_by_key(|flow| flow.start);
    Ok((flows, header.surplus("flows", count, rows)))
}

/// The first flow sets the form of all. Five fields that end in what looks like a size are a line
/// that was cut short, not one without a port.
fn lacks_port(row: &Row<'_>) -> bool {
    let fields: Vec<_> = row.remaining().collect();
    matches!(fields[..], [_, _, _, _, last] if !last.parse::<u64>().is_ok_and(|size| size >= 10))
}

fn flow(mut row: Row<'_>, nodes: usize, has_port: bool) -> Result<Flow, Error> {
    let form = if has_port {
        "a flow is `src dst priority port bytes start_seconds`"
    } else {
        "the first flow is `src dst priority bytes start_seconds`, so all must be"
    };
    if row.remaining().count() < 5 + usize::from(has_port) {
        return Err(row.error(format!("the line is truncated: {form}")));
    }
    let last_node = nodes.saturating_sub(1);
    let flow = Flow {
        src: row.field("the source", 0..=last_node)?,
        dst: row.field("the destination", 0..=last_node)?,
        priority: row.field("the priority", 0..=7)?,
        port: if has_port { row.field("the port", 0..=u16::MAX)? } else { USUAL_PORT },
        size: Bytes::new(row.field("the size in bytes", 1..=MAX_SIZE.get())?),
        start: Span::from_secs_f64(row.field("the start in seconds", 0.0..=MAX_START_SECONDS)?),
    };
    row.end(form)?;
    if flow.src == flow.dst {
        return Err(row.error(format!("host {} sends to itself", flow.src)));
    }
    Ok(flow)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_without_a_port_and_a_spreadsheets_give_the_same_flows() {
        let plain = parse("f", "2\n1 0 3 100 4000 2.0000005\n0 1 3 100 20000 3\n", 2).unwrap();
        assert_eq!((plain[0].size.get(), plain[0].start), (4000, Span::nanos(2_000_000_500)));
        for text in [
            "2 \n1 0 3 4000 2.0000005\n0 1 3 20000 3\n",
            "My flows\n2,,,,,\nsrc,dst,pg,port,bytes,start\n1,0,3,100,4000,2.0000005\n0,1,3,100,2.00E+04,3\n",
        ] {
            assert_eq!(parse_with_warning("f", text, 2), Ok((plain.clone(), None)), "{text}");
        }
    }

    #[test]
    fn lines_of_both_forms_in_one_file_are_refused() {
        for text in ["2\n1 0 3 100 4000 2\n1 0 3 4000 2.5", "2\n1 0 3 4000 2.5\n1 0 3 100 4000 2"] {
            assert_eq!(parse("f", text, 2).unwrap_err().place, "f, line 3");
        }
    }

    #[test]
    fn flows_beyond_the_count_are_counted_and_notes_are_not() {
        let text = "1\n1 0 3 100 5 2\n0 1 3 100 5 2\n\n0 1 3 100 6 2\nFirst line: 1 number\n";
        let (flows, warning) = parse_with_warning("f", text, 2).unwrap();
        assert_eq!(flows.len(), 1);
        assert!(warning.unwrap().contains("announces 1 flows and lists 3; the last 2 are left"));
    }
}
