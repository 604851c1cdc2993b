//! `rocecc-sim` as a user runs it.

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};
use std::fs;
use std::process::{Command, Stdio};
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

    /// The program, after the shell's `prelude`.
    fn command(&self, prelude: &str, arguments: &str) -> Command {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("{prelude}\nexec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_rocecc-sim"),
        ]);
        command.args(arguments.split(' ')).current_dir(self.0.path());
        command
    }

    /// Runs a command that must exit with `code`, and returns its standard error.
    fn run(&self, arguments: &str, code: i32) -> String {
        self.run_after("", arguments, code)
    }

    fn run_after(&self, prelude: &str, arguments: &str, code: i32) -> String {
        let output = self.command(prelude, arguments).output().unwrap();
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
    assert!(folder.read("study.html").contains("tor0 to host0"));
}

#[test]
fn a_study_of_hosts_with_firmware_sets_it_alone_beside_rocecc() {
    let folder = Folder::with(&[("a<b.toml", &SCENARIO.replace("1MiB", "8MiB"))]);
    let study = "study . --set host.firmware=dcqcn --seed 1-2";
    let runs = folder.results(&format!("{study} --html verdict.html"));
    assert_eq!(runs.len(), 2 * 8 * 2);
    let mean = |cc: &str| {
        let own =
            runs.iter().filter(|it| it["cc"] == cc && it["settings"] == json!(["scenario=a<b"]));
        own.map(|run| run["jobs"][0]["mean_us"].as_f64().unwrap() / 2.0).sum::<f64>()
    };
    let page = folder.read("verdict.html");
    let row = page.lines().find(|row| row.contains("<td class=label>a&lt;b<")).unwrap();
    for figure in [mean("none") / 1e3, mean("swift") / 1e3] {
        assert!(row.contains(&format!(">{figure:.3}ms<")), "{row}");
    }
    assert!(row.contains(&format!(">{:.2}<", mean("swift") / mean("none"))), "{row}");
    assert!(page.contains("simulated") && page.contains("<svg") && !page.contains("a<b"));
    assert!(["firmware", "tuned", "spraying"].iter().all(|it| page.contains(&format!(">{it}<"))));
}

#[test]
fn a_study_of_random_clusters_sets_rocecc_beside_the_best_tuning() {
    let folder = Folder::with(&[]);
    let runs = folder.results("study --random 3 --html random.html");
    let training = |run: &Value| run["training_us"].as_f64().unwrap();
    let is_tuning =
        |run: &&Value| run["cc"] == "none" && run["settings"][1] != "fabric.routing=packet";
    let best = runs.iter().filter(is_tuning).map(training).fold(f64::MAX, f64::min);
    let ours = runs.iter().find(|run| run["cc"] == "swift").map(training).unwrap();
    let page = folder.read("random.html");
    let row = page.lines().find(|row| row.contains("<td class=label>swift / tuned<")).unwrap();
    assert!(row.contains(&format!(">{:.2}<", ours / best)), "{row}");
}

#[test]
fn a_run_names_the_firmware_and_warns_of_the_table_that_it_ignores() {
    let folder = Folder::with(&[]);
    let run = "run s.toml --cc none,swift --set host.firmware=connectx --set control.dcqcn.g=0.5";
    let errors = folder.run(&format!("{run} --html run.html"), 0);
    assert!(errors.contains("control.dcqcn: has no effect"), "{errors}");
    assert!(folder.read("run.html").contains("swift against firmware"));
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

#[test]
fn input_that_may_mislead_is_named_on_the_terminal_and_in_both_files() {
    let folder = Folder::with(&[
        ("topology.txt", &format!("{TOPOLOGY}0 3 100G 1us 0\n1 3 100G 1us 0\n")),
        ("flow.txt", &format!("{FLOWS}0 1 3 100 5 2.1\n")),
        ("config.txt", "KMIN_MAP 1 25000000000 5\nENABLE_IRN 1\nQLEN_MON_END 5\n"),
        (
            "f.toml",
            "fabric = { hosts = 3, link_rate = '25G' }\njob = [{ name = 'f', kind = 'flows', file = 'flow.txt' }]",
        ),
    ]);
    let flows = "announces 2 flows and lists 3";
    for (command, hints) in [
        (
            &*format!("{REPLAY} --config config.txt"),
            &[
                "announces 3 links and lists 5",
                flows,
                "KMIN_MAP has no entry",
                "ENABLE_IRN 1 is not",
            ][..],
        ),
        ("run f.toml", &[flows]),
        ("run s.toml --set job.in.size=1.5", &["job.in.size: 1.5 has no unit"]),
    ] {
        let errors = folder.run(&format!("{command} --json out.json --html out.html"), 0);
        for text in [errors, folder.read("out.json"), folder.read("out.html")] {
            assert!(hints.iter().all(|hint| text.contains(hint)), "{command}: {text}");
        }
    }
}

#[test]
fn a_config_can_turn_pfc_off_and_name_an_algorithm_that_cc_replaces() {
    let config = "CC_MODE 12\nBUFFER_SIZE 1\nSIMULATOR_STOP_TIME 50000000000000.0\n";
    let folder = Folder::with(&[("on.txt", config), ("off.txt", &format!("{config}ENABLE_PFC 0"))]);
    let happened = |name: &str| {
        let run = &folder.results(&format!("{REPLAY} --cc none --config {name}"))[0];
        assert_eq!(run["flows"]["count"], 2);
        [run["pfc_pauses"] != 0, run["drops"] != 0]
    };
    assert_eq!([happened("on.txt"), happened("off.txt")], [[true, false], [false, true]]);
}

#[test]
fn gpus_of_one_server_talk_over_nvlink() {
    let topology = "4 2 1 1 4 H100\n2 3\n0 2 2880Gbps 25ns 0\n0 3 100Gbps 1us 0\n\
                    1 2 2880Gbps 25ns 0\n1 3 100Gbps 1us 0\n";
    let flows: String = (0..8).map(|nth| format!("0 1 3 4000 2.00{nth}\n")).collect();
    let folder = Folder::with(&[("topology.txt", topology), ("flow.txt", &format!("8\n{flows}"))]);
    let longest = folder.results(REPLAY)[0]["flows"]["fct_max_us"].as_f64().unwrap();
    assert!(longest < 1.0, "a single crossing of the ToR takes 2 us: {longest}");
}

#[test]
fn two_outputs_cannot_share_a_file() {
    let folder = Folder::with(&[("kept", "earlier")]);
    for command in
        ["run s.toml --json kept --html ./kept", &format!("{REPLAY} --json new --fct new")]
    {
        assert!(folder.run(command, 2).contains("is also given to --json"));
    }
    assert!(folder.read("kept") == "earlier" && !folder.0.path().join("new").exists());
}

#[test]
fn results_hold_all_that_repeats_them() {
    let folder = Folder::with(&[]);
    let command = "run s.toml --cc none --seed 3-4 --set fabric.buffer=1MiB";
    let runs = folder.results(&format!("{command} --html out.html"));
    let report: Value = folder.read("out.json").parse().unwrap();
    assert_eq!(report["rocecc_version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(report["seeds"], json!([3, 4]));
    assert_eq!(report["setups"][0]["overrides"], json!(["fabric.buffer=1MiB"]));
    assert_eq!(report["setups"][0]["fabric"]["link_delay"], "1us");
    let (ideal, taken) = (&runs[0]["ideal_us"]["in"], &runs[0]["jobs"][0]["mean_us"]);
    assert!((1.0..1.02).contains(&(taken.as_f64().unwrap() / ideal.as_f64().unwrap())));
    let page = folder.read("out.html");
    for text in [command, "3-4", "25Gbps", ">ideal<", ">PFC pauses of all switches<"] {
        assert!(page.contains(text), "{text}");
    }

    let file = &report["files"][0];
    let elsewhere = Folder::with(&[("s.toml", file["text"].as_str().unwrap())]);
    let stated = report["command"].as_str().unwrap().strip_prefix("rocecc-sim ").unwrap();
    assert_eq!(elsewhere.results(stated), runs);
}

#[test]
fn ctrl_c_keeps_the_finished_runs_and_leaves_no_cut_trace() {
    let folder = Folder::with(&[]);
    let sweep = "run s.toml --cc none --sweep job.in.size=1MiB,1000GiB --threads 1 --trace traces --json out.json";
    let mut child = folder.command("", sweep).stdout(Stdio::null()).spawn().unwrap();
    let traces = || -> Vec<String> {
        let entries = fs::read_dir(folder.0.path().join("traces")).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    };
    while !traces().iter().any(|name| name.contains("case2")) {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    kill(nix::unistd::Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(traces(), ["none_case1_flows.csv", "none_case1_queues.csv"]);
    let report: Value = folder.read("out.json").parse().unwrap();
    assert_eq!(report["runs"].as_array().unwrap().len(), 1);
    assert!(report["warnings"][0].as_str().unwrap().contains("only 1 of 2 runs"));
}

#[test]
fn memory_refuses_a_run_and_limits_how_many_go_at_a_time() {
    let text = "fabric = { hosts = 2048, link_rate = '400G' }\n\
                job = [{ name = 'all', kind = 'alltoall', size = '2KiB' }]";
    let folder = Folder::with(&[("all.toml", text)]);
    let errors = folder.run_after("ulimit -v 2000000", "run all.toml", 2);
    assert!(errors.contains("a run needs about") && errors.contains("ulimit -v"), "{errors}");
    let errors = folder.run_after("ulimit -v 300000", "run s.toml --seed 1-8 --threads 8", 0);
    assert!(errors.contains("at a time, not 8"), "{errors}");
}
