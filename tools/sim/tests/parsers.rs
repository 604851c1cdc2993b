//! No topology or config file makes a replay's loader panic.

#[path = "../../../tests/parsers/mutate.rs"]
mod mutate;

use mutate::{quick_and_million, survives_text};
use rocecc_sim::Replay;

quick_and_million! { topology_files config_files }

const TOPOLOGY: &str = "5 2 4\n3 4\n0 3 100Gbps 0.001ms 0\n1 3 25Gbps 1000ns 0\n\
    2 4 100Gbps 1us 0.001\n3 4 400Gbps 0.001ms 0\n";
const CONFIGS: [&str; 3] = [
    "PACKET_PAYLOAD_SIZE 1000\nBUFFER_SIZE 32\nSIMULATOR_STOP_TIME 4.00\nENABLE_QCN 1\n\
     ERROR_RATE_PER_LINK 0.0000\nKMIN_MAP 2 25000000000 100 100000000000 400\n\
     KMAX_MAP 1 100000000000 1600\nPMAX_MAP 1 100000000000 0.2\nFCT_OUTPUT_FILE fct.txt\n",
    "CC_MODE 1\nALPHA_RESUME_INTERVAL 1\nRATE_DECREASE_INTERVAL 4\nRP_TIMER 300\n\
     CLAMP_TARGET_RATE 0\nFAST_RECOVERY_TIMES 1\nEWMA_GAIN 0.00390625\nRATE_AI 50Mb/s\n\
     RATE_HAI 100Mb/s\nMIN_RATE 100Mb/s\nDCTCP_RATE_AI 1000Mb/s\nACK_HIGH_PRIO 1\n",
    "CC_MODE 10\nHAS_WIN 1\nVAR_WIN 1\nGLOBAL_T 1\nU_TARGET 0.95\nMI_THRESH 0\nFAST_REACT 1\n\
     INT_MULTI 4\nPINT_LOG_BASE 1.05\n",
];

/// Loads a replay whose file `name` is each of the damaged `samples` in turn.
fn loading_survives(count: usize, name: &str, samples: &[&str]) {
    // In memory, since a file is rewritten for each input.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let write = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    };
    let topology = write("topology", TOPOLOGY);
    let flows = write("flows", "1\n0 2 3 100 1000000 2.0\n");
    let config = write("config", "CC_MODE 3\n");
    survives_text(count, samples, |text| {
        write(name, text);
        Replay::load(&topology, &flows, Some(&config)).is_ok()
    });
}

fn topology_files(count: usize) {
    loading_survives(count, "topology", &[TOPOLOGY]);
}

fn config_files(count: usize) {
    loading_survives(count, "config", &CONFIGS);
}
