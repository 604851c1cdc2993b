//! The config keys that a replay does not act on, and whether that changes its result.

use rocecc_model::scenario::flows::Row;

/// Keys whose effect is not modelled, each with the value that needs none and what happens instead.
const UNMODELLED: [(&str, f64, &str); 12] = [
    ("ENABLE_IRN", 0.0, "loss is repaired by go-back-N"),
    ("LB_MODE", 0.0, "each flow keeps one ECMP path"),
    ("USE_DYNAMIC_PFC_THRESHOLD", 1.0, "PFC's threshold follows the free buffer"),
    ("NIC_TOTAL_PAUSE_TIME", 0.0, "NICs never stall"),
    ("L2_ACK_INTERVAL", 1.0, "each packet is acknowledged"),
    ("L2_BACK_TO_ZERO", 0.0, "loss is repaired by go-back-N"),
    ("L2_TEST_READ", 0.0, "flows are writes"),
    ("RATE_BOUND", 1.0, "flows are always paced"),
    ("MULTI_RATE", 0.0, "HPCC keeps one rate for all hops"),
    ("SAMPLE_FEEDBACK", 0.0, "HPCC reads every ACK"),
    ("PINT_PROB", 1.0, "every packet carries PINT"),
    ("RANDOM_SEED", 1.0, "--seed chooses the seed"),
];

/// Parts of the names of keys that choose files, monitors and the making of flow files, or that
/// matter only together with a key above.
const HARMLESS: [&str; 9] = [
    "_FILE",
    "MON_",
    "MONITORING",
    "TRACE",
    "FLOWGEN_",
    "CONWEAVE_",
    "L2_CHUNK_SIZE",
    "PAUSE_TIME",
    "QLEN_",
];

/// Why the result may differ from ns-3's, if it may. `row` is what follows `key`.
pub fn objection(key: &str, row: &Row<'_>) -> Option<String> {
    let value = row.peek().unwrap_or_default();
    match UNMODELLED.iter().find(|(known, ..)| *known == key) {
        Some(&(_, neutral, _)) if value.parse() == Ok(neutral) => None,
        Some((.., instead)) => {
            Some(format!("{key} {value} is not modelled, which changes the result: {instead}"))
        }
        None if key == "LOAD" || HARMLESS.iter().any(|part| key.contains(part)) => None,
        None => Some(format!("{key} is an unknown key; ignoring it may change the result")),
    }
}
