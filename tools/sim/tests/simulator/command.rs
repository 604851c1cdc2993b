//! `rocecc-sim` as a user runs it.

use serde_json::Value;
use std::fs;
use tempfile::TempDir;

const SCENARIO: &str = "[fabric]\nhosts = 5\nlink_rate = '25G'\n\
                        [[job]]\nname = 'in'\nkind = 'incast'\nfrom = '1-4'\nto = 0\nsize = '1MiB'\n";
const TOPOLOGY: &str = "4 1 3\n3\n0 3 100Gbps 0.001ms 0\n1 3 100Gbps 1000ns 0\n2 3 100Gbps 1us 0\n";
const FLOWS: &str = "2\n1 0 3 100 2000000 2\n2 0 3 100 2000000 2.00001\n";

/// A folder of good input files, and the ones given in their place.
struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let good = [("s.toml", SCENARIO), ("topology.txt", TOPOLOGY), ("flow.txt", FLOWS)];
        for (name, text) in good.iter().chain(files) {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    /// Runs a command that must exit with `code`, and returns its standard error.
    fn run(&self, arguments: &str, code: i32) -> String {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_rocecc-sim"));
        let output =
            command.args(arguments.split(' ')).current_dir(self.0.path()).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{arguments}: {errors}");
        errors
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// The runs of a command, without their wall time.
    fn results(&self, arguments: &str) -> Vec<Value> {
        self.run(&format!("{arguments} --json out.json"), 0);
        let report: Value = self.read("out.json").parse().unwrap();
        let mut runs = report["runs"].as_array().unwrap().clone();
        runs.iter_mut().for_each(|run| run["wall_s"] = Value::Null);
        runs
    }
}

const REPLAY: &str = "replay topology.txt flow.txt";

#[test]
fn a_seed_gives_the_same_results_on_any_number_of_cores() {
    let folder = Folder::with(&[]);
    let command = "run s.toml --cc dcqcn,facc --seed 1-2 --sweep fabric.mtu=1024,4096";
    let runs = folder.results(command);
    assert_eq!(runs.len(), 8);
    assert_eq!(runs, folder.results(&format!("{command} --threads 1 --trace traces")));
    assert_ne!(runs[0]["jobs"], runs[1]["jobs"], "another seed marks other packets");
    assert_eq!(runs[7]["settings"][0], "fabric.mtu=4096");
}

#[test]
fn a_study_has_one_run_per_algorithm_with_the_jobs_of_every_scenario() {
    let folder = Folder::with(&[("t.toml", &SCENARIO.replace("1MiB", "8MiB"))]);
    let runs = folder.results("study . --html study.html");
    assert_eq!(runs.len(), 8);
    let alone = &folder.results("run t.toml --cc none")[0];
    let job = &runs[0]["jobs"][1];
    assert_eq!((&job["name"], &job["total_us"]), (&"t".into(), &alone["jobs"][0]["total_us"]));
    assert_eq!(job["counters"]["pfc_pauses"], alone["pfc_pauses"]);
    assert!(folder.read("study.html").contains("switch 5 to host 0"));
}

#[test]
fn traces_account_for_the_run() {
    let folder = Folder::with(&[]);
    folder.run("run s.toml --trace traces", 0);
    let (flows, queues) =
        (folder.read("traces/swift_flows.csv"), folder.read("traces/swift_queues.csv"));
    assert!(flows.starts_with(
        "time_us,flow,job,src,dst,goodput_gbps,rtt_us,rate_limit_gbps,window_bytes\n"
    ));
    let goodput = |row: &str| row.split(',').nth(5).unwrap().parse::<f64>().unwrap();
    let rates: Vec<f64> = flows.lines().skip(1).map(goodput).collect();
    let mean = rates.iter().sum::<f64>() / rates.len() as f64;
    assert!((5.0..7.5).contains(&mean), "four flows share 25 Gb/s: {mean}");
    assert!(
        queues.starts_with("time_us,switch,towards,queue_bytes,sent_bytes\n")
            && queues.lines().count() > 100
    );
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    let untidy = |text: &str| {
        format!(
            "\u{feff}{}\r\nThe rest is a note.",
            text.replace('\n', " \r\n\r\n").replace(' ', "\t")
        )
    };
    let folder = Folder::with(&[("topology.txt", &untidy(TOPOLOGY)), ("flow.txt", &untidy(FLOWS))]);
    assert_eq!(folder.results(REPLAY), Folder::with(&[]).results(REPLAY));
}

#[test]
fn a_config_file_sets_the_algorithm_and_its_ignored_keys_are_listed() {
    let config =
        "CC_MODE 3\nU_TARGET 0.5\nRATE_AI 50Mb/s\nQLEN_MON_START 0\nKMIN_MAP 1 100000000000 400\n";
    let folder =
        Folder::with(&[("config.txt", config), ("stop.txt", "SIMULATOR_STOP_TIME 2.0001\n")]);
    let command = format!("{REPLAY} --config config.txt");
    assert!(folder.run(&command, 0).contains("ignored: QLEN_MON_START\n"));
    let run = &folder.results(&command)[0];
    assert_eq!(run["cc"], "hpcc");
    assert!((0.45..0.6).contains(&run["utilisation"].as_f64().unwrap()), "{run}");
    assert_eq!(folder.results(&format!("{REPLAY} --config stop.txt"))[0]["unfinished_flows"], 2);
}

#[test]
fn each_run_gets_its_own_fct_file() {
    let folder = Folder::with(&[]);
    folder.run(&format!("{REPLAY} --cc none,hpcc --fct fct.txt"), 0);
    assert!(
        folder.read("fct_none.txt").starts_with("0b000101 0b000001 10000 100 2000000 2000000000 ")
    );
    assert_eq!(folder.read("fct_hpcc.txt").lines().count(), 2);
}

#[test]
fn bad_input_exits_2_and_names_its_cause() {
    let cases = [
        ("flow.txt", "3\n1 0 3 100 2000 2\n", "truncated: it announces 3 flows and holds 1"),
        ("flow.txt", "1\n1 0 3 100 20", "the line is truncated"),
        ("flow.txt", "1\n1 3 3 100 2000 2\n", "3 is a switch"),
        (
            "topology.txt",
            "4 1 2\n3\n0 3 100G 1us 0\n1 3 100G 1us 0\n",
            "disconnected: a flow has no path from host 2 to host 0",
        ),
        (
            "topology.txt",
            "4 1 3\n3\n0 3 100G 1us 0\n",
            "truncated: it announces 3 links and holds 1",
        ),
        ("topology.txt", "4 1 1\n3\n0 4 100G 1us 0\n", "topology.txt, line 3"),
        ("config.txt", "\n", "the file is empty"),
        ("config.txt", "\nCC_MODE 2\n", "config.txt, line 2"),
    ];
    for (name, text, cause) in cases {
        let errors = Folder::with(&[("config.txt", "CC_MODE 3"), (name, text)])
            .run(&format!("{REPLAY} --config config.txt"), 2);
        assert!(errors.contains(cause), "{errors}");
    }
    let folder = Folder::with(&[]);
    assert!(folder.run("run s.toml --json s.toml", 2).contains("is an input"));
    assert!(folder.run("run s.toml --sweep fabric.mtu=1024,1500", 2).contains("1500"));
    assert_eq!(folder.read("s.toml"), SCENARIO);
}

#[test]
fn a_deadlock_is_named_and_the_other_runs_are_kept() {
    let (mut topology, mut flows) = ("10 5 10\n5 6 7 8 9\n".to_owned(), "5\n".to_owned());
    for n in 0..5 {
        topology += &format!("{n} {0} 100G 1us 0\n{0} {1} 100G 1us 0\n", 5 + n, 5 + (n + 1) % 5);
        flows += &format!("{n} {} 3 100 20000000 2\n", (n + 2) % 5);
    }
    let folder = Folder::with(&[
        ("topology.txt", &topology),
        ("flow.txt", &flows),
        ("config.txt", "BUFFER_SIZE 2"),
    ]);
    let errors =
        folder.run(&format!("{REPLAY} --config config.txt --cc none,hpcc --json out.json"), 1);
    assert!(errors.contains("none: PFC deadlock") && errors.contains("switches ["), "{errors}");
    assert!(folder.read("out.json").contains("\"hpcc\""));
}
