//! Config files of the HPCC simulator, `KEY value` on each line, and its run script's defaults.

use super::unused;
use crate::endpoint::nic::Window;
use rocecc_core::cc::{self, Fraction, Marking, Positive};
use rocecc_core::units::{Bytes, Rate, Span};
use rocecc_model::scenario::Error;
use rocecc_model::scenario::flows::{Row, rows};
use std::collections::{BTreeMap, BTreeSet};

const MODES: [(u32, cc::Name); 5] = [
    (1, cc::Name::Dcqcn),
    (3, cc::Name::Hpcc),
    (7, cc::Name::Timely),
    (8, cc::Name::Dctcp),
    (10, cc::Name::HpccPint),
];

/// A later stop stands for none: SimAI and ASTRA-sim write a million years.
const LATEST_STOP_SECONDS: f64 = 1e6;

/// A value for each link rate, in bits per second.
type ByRate = BTreeMap<u64, f64>;

/// Everything about a replay but its topology and flows.
#[derive(Debug, Clone)]
pub struct Config {
    /// An error if `CC_MODE` names an algorithm that we lack, which matters only without `--cc`.
    pub cc: Result<Option<cc::Name>, Error>,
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
    pub pfc: bool,
    /// When a link fails, and its two nodes.
    pub link_down: Option<(Span, [u32; 2])>,
    /// The keys that have no effect here, and would not change the result in ns-3.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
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
            cc: Ok(None),
            params: cc::Params::published(rate),
            mtu: 1000,
            buffer: Bytes::mib(((0.32 * rate.as_gbps()).round() as u64).max(1)),
            stop: None,
            link_down: None,
            global_rtt: true,
            int_multiple: ((rate.as_gbps() / 25.0) as u64).max(1),
            pint_base: 1.01,
            error_rate: 0.0,
            pfc: true,
            ignored: Vec::new(),
            warnings: Vec::new(),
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
        let mut given = BTreeMap::new();
        for mut row in rows(name, text) {
            let key = row.word().unwrap_or_default().to_uppercase();
            let value: Vec<_> = row.remaining().collect();
            if self.fabric_key(&key, &mut row)? || self.algorithm_key(&key, &mut row)? {
                // The simulators' own annotated config explains each key in braces.
                if !row.peek().is_some_and(|word| word.starts_with('{')) {
                    row.end("a line is `KEY value`")?;
                }
                if given.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier != value)
                {
                    self.warn(
                        &row,
                        format!("{key} is given again with another value, which holds"),
                    );
                }
            } else if !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(row.error(format!("{key:?} is no key: a line is `KEY value`")));
            } else if let Some(objection) = unused::objection(&key, &row) {
                self.warn(&row, objection);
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

    /// Warns where the marking of switch ports of these `rates` is not what the file `name` meant.
    pub fn check_marking(&mut self, name: &str, rates: impl Iterator<Item = Rate>) {
        let rates: BTreeSet<u64> = rates.map(|rate| rate.as_bps() as u64).collect();
        for (bits, rate) in rates.into_iter().map(|bits| (bits, Rate::bps(bits as f64))) {
            let algorithm = self.cc.clone().ok().flatten().unwrap_or(cc::Name::Dcqcn);
            let Some(Marking { kmin, kmax, pmax }) = self.marking(algorithm, rate) else {
                return;
            };
            let [kmin, kmax] = [kmin, kmax].map(|bytes| bytes.as_f64() / 1000.0);
            for (key, map, used) in [
                ("KMIN_MAP", &self.kmin, kmin),
                ("KMAX_MAP", &self.kmax, kmax),
                ("PMAX_MAP", &self.pmax, pmax),
            ] {
                if !map.is_empty() && !map.contains_key(&bits) {
                    self.warnings.push(format!(
                        "{name}: {key} has no entry for the links of {rate}, which take the default \
                         ({used} under {algorithm}). Add the pair `{bits} VALUE`"
                    ));
                }
            }
            if kmin > kmax {
                self.warnings.push(format!(
                    "{name}: at {rate}, KMIN_MAP's {kmin} is above KMAX_MAP's {kmax}, so nothing is \
                     marked up to {kmin} KB and everything beyond. Are they swapped?"
                ));
            }
        }
    }

    fn warn(&mut self, row: &Row<'_>, message: String) {
        self.warnings.push(row.error(message).to_string());
    }

    /// A count, then so many pairs of a link rate and a value of at most `most`.
    fn by_rate(&mut self, key: &str, row: &mut Row<'_>, most: f64) -> Result<ByRate, Error> {
        let count = row.field(&format!("the count of {key}"), 0..=1000)?;
        let (mut map, mut listed) = (ByRate::new(), 0);
        while listed < count || !row.is_prose() {
            let rate =
                row.rate(&format!("a link rate of {key}"), Rate::bps(1.0)..=Rate::bps(2e15))?;
            map.insert(rate.as_bps() as u64, row.field(&format!("a value of {key}"), 0.0..=most)?);
            listed += 1;
        }
        if listed > count {
            let message = format!(
                "{key} announces {count} pairs and lists {listed}; all are used, where ns-3 reads {count}"
            );
            self.warn(row, message);
        }
        Ok(map)
    }

    /// Returns whether it knows `key`.
    fn fabric_key(&mut self, key: &str, row: &mut Row<'_>) -> Result<bool, Error> {
        match key {
            "PACKET_PAYLOAD_SIZE" => self.mtu = row.field(key, 64..=9000)?,
            "BUFFER_SIZE" => self.buffer = Bytes::mib(row.field(key, 1..=2048)?),
            "SIMULATOR_STOP_TIME" => {
                let seconds = row.field(key, 0.0..=f64::INFINITY)?;
                self.stop = (seconds <= LATEST_STOP_SECONDS).then(|| Span::from_secs_f64(seconds));
            }
            // With any other value it is reported as unknown, and not refused.
            "ENABLE_PFC" if flag(key, &mut row.clone()).is_ok() => self.pfc = flag(key, row)?,
            "LINK_DOWN" if link_down(&mut row.clone()).is_ok() => self.link_down = link_down(row)?,
            "ENABLE_QCN" => self.marks = flag(key, row)?,
            "ERROR_RATE_PER_LINK" => self.error_rate = row.field(key, 0.0..=0.5)?,
            "KMIN_MAP" => self.kmin = self.by_rate(key, row, 1e9)?,
            "KMAX_MAP" => self.kmax = self.by_rate(key, row, 1e9)?,
            "PMAX_MAP" => self.pmax = self.by_rate(key, row, 1.0)?,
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
            "CC_MODE" => self.cc = mode(row.field(key, 0..=u32::MAX)?, row).map(Some),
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
    let word = row.peek().and_then(|word| word.to_lowercase().parse().ok());
    match word {
        Some(value) => Ok(row.word().is_some() && value),
        None => Ok(row.field(key, 0..=1)? == 1),
    }
}

fn micros(key: &str, row: &mut Row<'_>) -> Result<Option<Positive<Span>>, Error> {
    Ok(Some(Positive(Span::from_secs_f64(row.field(key, 0.001..=1e9)? / 1e6))))
}

fn rate(key: &str, row: &mut Row<'_>) -> Result<Option<Positive<Rate>>, Error> {
    Ok(Some(Positive(row.rate(key, Rate::bps(1e3)..=Rate::gbps(12_800.0))?)))
}

fn mode(number: u32, row: &Row<'_>) -> Result<cc::Name, Error> {
    let found = MODES.iter().find(|(known, _)| *known == number);
    found.map(|(_, name)| *name).ok_or_else(|| {
        let allowed = MODES.map(|(number, name)| format!("{number} ({name})")).join(", ");
        row.error(format!("CC_MODE is {number}; allowed: {allowed}, or any with --cc"))
    })
}

/// `MICROSECONDS NODE NODE`, counted from 2 s as flows' starts usually are. A time of 0 is never.
fn link_down(row: &mut Row<'_>) -> Result<Option<(Span, [u32; 2])>, Error> {
    let after = Span::micros(row.field("LINK_DOWN's time", 0..=1_000_000_000_000)?);
    let ends = [row.field("a node", 0..=u32::MAX)?, row.field("a node", 0..=u32::MAX)?];
    Ok((!after.is_zero()).then_some((Span::secs(2) + after, ends)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate::gbps(100.0);

    fn read(text: &str) -> Config {
        let mut config = Config::published(RATE);
        config.read("c", text).unwrap();
        config.check_marking("c", [RATE].into_iter());
        config
    }

    #[test]
    fn the_descendants_spellings_are_read_without_a_warning() {
        let config = read(
            "SIMULATOR_STOP_TIME 50000000000000.0\nBUFFER_SIZE 9.0 {in MB, per switch}\n\
             RATE_AI 40.0 Mb/s\nKMIN_MAP 1 1e11 150\nENABLE_PFC false\nENABLE_IRN 0\n\
             LINK_DOWN 0 0 0\nPINT_PROB 1.0\nCNP_MON_FILE cnp.txt\nCC_MODE 12\n",
        );
        assert_eq!((config.stop, config.buffer, config.pfc), (None, Bytes::mib(9), false));
        assert_eq!(config.params.dcqcn.rate_ai.unwrap().0, Rate::mbps(40.0));
        assert_eq!(config.marking(cc::Name::Dcqcn, RATE).unwrap().kmin.get(), 150_000);
        assert_eq!(config.ignored, ["ENABLE_IRN", "PINT_PROB", "CNP_MON_FILE"]);
        assert_eq!(config.warnings, [""; 0]);
        assert!(config.cc.unwrap_err().message.contains("--cc"));
    }

    #[test]
    fn whatever_changes_the_result_gets_a_warning_of_its_own() {
        for (text, hint) in [
            ("KMIN_MAP 1 25000000000 5", "KMIN_MAP has no entry for the links of 100Gbps"),
            ("KMIN_MAP 1 1e11 500\nKMAX_MAP 1 1e11 50", "KMIN_MAP's 500 is above KMAX_MAP's 50"),
            ("PMAX_MAP 1 25e9 0.1 1e11 0.3", "PMAX_MAP announces 1 pairs and lists 2"),
            ("ENABLE_IRN 1", "line 1: ENABLE_IRN 1 is not modelled"),
            ("LB_MODE 9", "LB_MODE 9 is not modelled"),
            ("LINK_DOWN soon", "LINK_DOWN is an unknown key"),
            ("U_TRAGET 0.9", "U_TRAGET is an unknown key"),
            ("HAS_WIN 1\nHAS_WIN 1\nHAS_WIN 0", "line 3: HAS_WIN is given again"),
        ] {
            let Config { warnings, ignored, .. } = read(text);
            assert!(warnings.len() == 1 && warnings[0].contains(hint), "{warnings:?}");
            assert_eq!(ignored, [""; 0]);
        }
    }
}
