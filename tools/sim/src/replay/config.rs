//! Config files of the HPCC simulator, `KEY value` on each line, and its run script's defaults.

use crate::endpoint::nic::Window;
use rocecc::cc::{self, Fraction, Marking, Positive};
use rocecc::scenario::Error;
use rocecc::scenario::flows::{Row, rows};
use rocecc::units::{Bytes, Rate, Span};
use std::collections::BTreeMap;

const MODES: [(u8, cc::Name); 5] = [
    (1, cc::Name::Dcqcn),
    (3, cc::Name::Hpcc),
    (7, cc::Name::Timely),
    (8, cc::Name::Dctcp),
    (10, cc::Name::HpccPint),
];

/// A value for each link rate, in bits per second.
type ByRate = BTreeMap<u64, f64>;

/// Everything about a replay but its topology and flows.
#[derive(Debug, Clone)]
pub struct Config {
    pub cc: Option<cc::Name>,
    pub params: cc::Params,
    pub mtu: u32,
    pub buffer: Bytes,
    /// Flows that have not ended by then are reported as unfinished.
    pub stop: Option<Span>,
    pub global_rtt: bool,
    pub int_multiple: u64,
    pub pint_base: f64,
    /// For links that have no error rate of their own.
    pub error_rate: f64,
    /// The keys that have no effect here.
    pub ignored: Vec<String>,
    marks: bool,
    ack_priority: Option<bool>,
    has_window: Option<bool>,
    variable_window: bool,
    kmin: ByRate,
    kmax: ByRate,
    pmax: ByRate,
}

impl Config {
    /// What the HPCC simulator's run script chooses for NICs of `rate`.
    pub fn published(rate: Rate) -> Self {
        Self {
            cc: None,
            params: cc::Params::published(rate),
            mtu: 1000,
            buffer: Bytes::mib(((0.32 * rate.as_gbps()).round() as u64).max(1)),
            stop: None,
            global_rtt: true,
            int_multiple: ((rate.as_gbps() / 25.0) as u64).max(1),
            pint_base: 1.01,
            error_rate: 0.0,
            ignored: Vec::new(),
            marks: true,
            ack_priority: None,
            has_window: None,
            variable_window: true,
            kmin: ByRate::new(),
            kmax: ByRate::new(),
            pmax: ByRate::new(),
        }
    }

    /// Applies a config file's keys.
    pub fn read(&mut self, name: &str, text: &str) -> Result<(), Error> {
        if rows(name, text).next().is_none() {
            return Err(Error::new(name, "the file is empty; it holds lines of `KEY value`"));
        }
        for mut row in rows(name, text) {
            let key = row.word().unwrap_or_default().to_uppercase();
            if self.fabric_key(&key, &mut row)? || self.algorithm_key(&key, &mut row)? {
                row.end("a line is `KEY value`")?;
            } else if !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(row.error(format!("{key:?} is no key: a line is `KEY value`")));
            } else {
                self.ignored.push(key);
            }
        }
        Ok(())
    }

    pub fn window(&self) -> Option<Window> {
        self.has_window.map(|has_window| match (has_window, self.variable_window) {
            (false, _) => Window::None,
            (true, false) => Window::Fixed,
            (true, true) => Window::Variable,
        })
    }

    /// Whether a paused host still sends ACKs, which is all that `ACK_HIGH_PRIO` does.
    pub fn prioritises_acks(&self, name: cc::Name) -> bool {
        self.ack_priority.unwrap_or(matches!(name, cc::Name::Dcqcn | cc::Name::Timely))
    }

    /// The marking on ports of `rate`.
    pub fn marking(&self, name: cc::Name, rate: Rate) -> Option<Marking> {
        let (kmin, kmax, pmax) =
            if name == cc::Name::Dctcp { (3.0, 3.0, 1.0) } else { (4.0, 16.0, 0.2) };
        let given = |map: &ByRate| map.get(&(rate.as_bps() as u64)).copied();
        let bytes = |map, per_gbps: f64| {
            Bytes::from_f64(1000.0 * given(map).unwrap_or(per_gbps * rate.as_gbps()))
        };
        (self.marks && name != cc::Name::None).then(|| Marking {
            kmin: bytes(&self.kmin, kmin),
            kmax: bytes(&self.kmax, kmax),
            pmax: given(&self.pmax).unwrap_or(pmax),
        })
    }

    /// Returns whether it knows `key`.
    fn fabric_key(&mut self, key: &str, row: &mut Row<'_>) -> Result<bool, Error> {
        match key {
            "PACKET_PAYLOAD_SIZE" => self.mtu = row.field(key, 64..=9000)?,
            "BUFFER_SIZE" => self.buffer = Bytes::mib(row.field(key, 1..=2048)?),
            "SIMULATOR_STOP_TIME" => {
                self.stop = Some(Span::from_secs_f64(row.field(key, 0.0..=1e6)?));
            }
            "ENABLE_QCN" => self.marks = flag(key, row)?,
            "ERROR_RATE_PER_LINK" => self.error_rate = row.field(key, 0.0..=0.5)?,
            "KMIN_MAP" => self.kmin = by_rate(key, row, 1e9)?,
            "KMAX_MAP" => self.kmax = by_rate(key, row, 1e9)?,
            "PMAX_MAP" => self.pmax = by_rate(key, row, 1.0)?,
            "INT_MULTI" => self.int_multiple = row.field(key, 1..=1024)?,
            "PINT_LOG_BASE" => self.pint_base = row.field(key, 1.001..=2.0)?,
            "ACK_HIGH_PRIO" => self.ack_priority = Some(flag(key, row)?),
            "GLOBAL_T" => self.global_rtt = flag(key, row)?,
            "HAS_WIN" => self.has_window = Some(flag(key, row)?),
            "VAR_WIN" => self.variable_window = flag(key, row)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Returns whether it knows `key`. One key may serve several algorithms.
    fn algorithm_key(&mut self, key: &str, row: &mut Row<'_>) -> Result<bool, Error> {
        let cc::Params { dcqcn, dctcp, timely, hpcc, hpcc_pint, .. } = &mut self.params;
        match key {
            "CC_MODE" => self.cc = Some(mode(row)?),
            "ALPHA_RESUME_INTERVAL" => dcqcn.alpha_timer = micros(key, row)?,
            "RATE_DECREASE_INTERVAL" => dcqcn.decrease_timer = micros(key, row)?,
            "RP_TIMER" => dcqcn.increase_timer = micros(key, row)?,
            "CLAMP_TARGET_RATE" => dcqcn.clamp_target = flag(key, row)?,
            "FAST_RECOVERY_TIMES" => dcqcn.fast_recovery = row.field(key, 0..=1000)?,
            "EWMA_GAIN" => [dcqcn.g, dctcp.g] = [Fraction(row.field(key, 1e-9..=1.0)?); 2],
            "RATE_AI" => [dcqcn.rate_ai, timely.delta, hpcc.rate_ai] = [rate(key, row)?; 3],
            "RATE_HAI" => [dcqcn.rate_hai, timely.rate_hai] = [rate(key, row)?; 2],
            "DCTCP_RATE_AI" => dctcp.rate_ai = rate(key, row)?,
            "MIN_RATE" => {
                [dcqcn.min_rate, dctcp.min_rate, timely.min_rate, hpcc.min_rate] =
                    [rate(key, row)?; 4];
            }
            "U_TARGET" => hpcc.eta = Fraction(row.field(key, 0.01..=1.0)?),
            "MI_THRESH" => hpcc.max_stage = row.field(key, 0..=1000)?,
            "FAST_REACT" => hpcc.fast_react = flag(key, row)?,
            _ => return Ok(false),
        }
        hpcc_pint.0 = *hpcc;
        Ok(true)
    }
}

fn flag(key: &str, row: &mut Row<'_>) -> Result<bool, Error> {
    Ok(row.field(key, 0..=1)? == 1)
}

fn micros(key: &str, row: &mut Row<'_>) -> Result<Option<Positive<Span>>, Error> {
    Ok(Some(Positive(Span::from_secs_f64(row.field(key, 0.001..=1e9)? / 1e6))))
}

fn rate(key: &str, row: &mut Row<'_>) -> Result<Option<Positive<Rate>>, Error> {
    Ok(Some(Positive(row.field(key, Rate::bps(1e3)..=Rate::gbps(12_800.0))?)))
}

fn mode(row: &mut Row<'_>) -> Result<cc::Name, Error> {
    let number = row.field("CC_MODE", 0..=u8::MAX)?;
    let found = MODES.iter().find(|(known, _)| *known == number);
    found.map(|(_, name)| *name).ok_or_else(|| {
        let allowed = MODES.map(|(number, name)| format!("{number} ({name})")).join(", ");
        row.error(format!("CC_MODE is {number}; allowed: {allowed}"))
    })
}

/// A count, then so many pairs of a link rate and a value of at most `most`.
fn by_rate(key: &str, row: &mut Row<'_>, most: f64) -> Result<ByRate, Error> {
    let count = row.field(&format!("the count of {key}"), 0..=1000)?;
    let pair = |_| {
        let rate = row.field(&format!("a link rate of {key}, in bit/s"), 1..=1 << 50)?;
        Ok((rate, row.field(&format!("a value of {key}"), 0.0..=most)?))
    };
    (0..count).map(pair).collect()
}
