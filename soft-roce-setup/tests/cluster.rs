//! rocecc as operators install and launch it. All of these are slow.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use tempfile::TempDir;

const LAB: &str = env!("CARGO_BIN_EXE_rocecc-lab");
const ALLREDUCE: [&str; 7] = ["rocecc-allreduce", "-b", "256K", "-e", "256K", "-n", "2"];
const PROGRAMS: [(&str, &str); 5] = [
    ("roceccd", "roceccd"),
    ("rocecc-ctl", "rocecc"),
    ("rocecc-allreduce", "rocecc-allreduce"),
    ("rocecc-lab", "rocecc-lab"),
    ("rocecc-sim", "rocecc-sim"),
];

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn guest_script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/guest").join(name)
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    println!("{text}");
    assert!(output.status.success(), "{command:?}: {}", output.status);
    text
}

fn built(script: &str) -> PathBuf {
    let said = output(&mut Command::new(repository().join("packaging").join(script)));
    repository().join(said.lines().last().unwrap())
}

/// Built once, since two builds at a time would write the same file.
fn deb() -> &'static Path {
    static PACKAGE: OnceLock<PathBuf> = OnceLock::new();
    PACKAGE.get_or_init(|| built("build-deb.sh"))
}

fn rpm() -> &'static Path {
    static PACKAGE: OnceLock<PathBuf> = OnceLock::new();
    PACKAGE.get_or_init(|| built("build-rpm.sh"))
}

/// The demo, made small, from an installation whose programs are in `folders` and nowhere else.
fn assert_demo_runs(folders: &[PathBuf]) {
    let elsewhere = tempfile::tempdir().unwrap();
    let path =
        std::env::join_paths(folders.iter().cloned().chain(["/usr/bin".into(), "/bin".into()]))
            .unwrap();
    let mut demo = Command::new(folders[0].join("rocecc-lab"));
    demo.args(["demo", "--set", "job.train.size=256KiB", "--json", "demo.json"]);
    output(demo.env("PATH", path).current_dir(&elsewhere));
    let report = rocecc_model::report::Report::from_json(
        &fs::read_to_string(elsewhere.path().join("demo.json")).unwrap(),
    );
    assert_eq!(report.unwrap().runs.len(), 3);
}

#[test]
#[ignore = "slow"]
fn the_package_is_complete_and_its_demo_runs() {
    let root = tempfile::tempdir().unwrap();
    output(Command::new("dpkg-deb").arg("--extract").arg(deb()).arg(root.path()));
    for (_, program) in PROGRAMS {
        let mut man = Command::new("man");
        assert!(
            output(man.arg("--manpath").arg(root.path().join("usr/share/man")).arg(program))
                .contains("SYNOPSIS")
        );
        let completion = root.path().join("usr/share/bash-completion/completions").join(program);
        output(
            Command::new("bash")
                .args(["-c", r#"source "$0" && complete -p "$1""#])
                .arg(completion)
                .arg(program),
        );
    }
    assert_demo_runs(&["usr/bin", "usr/sbin"].map(|folder| root.path().join(folder)));
}

#[test]
#[ignore = "slow"]
fn cargo_installs_from_git_and_the_demo_runs() {
    let root = tempfile::tempdir().unwrap();
    let mut cargo = Command::new("cargo");
    cargo.args(["install", "--locked", "--git", &format!("file://{}", repository().display())]);
    cargo.args(PROGRAMS.map(|(package, _)| package)).arg("--root").arg(root.path());
    output(
        cargo
            .args(["--target-dir", concat!(env!("CARGO_TARGET_TMPDIR"), "/install")])
            .current_dir(&root),
    );
    assert_demo_runs(&[root.path().join("bin")]);
    let mut run = Command::new(root.path().join("bin/rocecc"));
    run.args(["run", "--", "cat", "/proc/self/maps"]).env("XDG_CACHE_HOME", root.path());
    assert!(output(&mut run).contains("librocecc_verbs.so"));
}

#[test]
#[ignore = "slow"]
fn the_service_lives_its_whole_life_under_systemd() {
    let (mut lab, folder) = (Command::new(LAB), tempfile::tempdir().unwrap());
    lab.args(["exec", "--systemd", "--"]).arg(guest_script("systemd.sh")).arg(deb());
    output(lab.current_dir(&folder));
}

/// `launcher` must start four ranks, each of which must take its own device.
fn assert_launches(folder: &Path, launcher: &[&str]) {
    let mut lab = Command::new(LAB);
    lab.args([
        "exec",
        "--realtime",
        "--",
        "sh",
        "-c",
        r#""$@" && rocecc-lab counters >counters.json"#,
        "sh",
    ]);
    let said = output(lab.args(launcher).args(ALLREDUCE).current_dir(folder));
    assert!(said.contains("Out of bounds values : 0 OK") && said.contains("swift"));
    let counters: serde_json::Value =
        serde_json::from_slice(&fs::read(folder.join("counters.json")).unwrap()).unwrap();
    for host in 0..4 {
        assert!(
            counters["hosts"][host]["sent"]["payload_bytes"].as_u64() > Some(256 << 10),
            "{counters}"
        );
    }
}

const MPIRUN: &str =
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -n 4";

#[test]
#[ignore = "slow"]
fn mpirun_launches_the_allreduce() {
    assert_launches(tempfile::tempdir().unwrap().path(), &MPIRUN.split(' ').collect::<Vec<_>>());
}

#[test]
#[ignore = "slow"]
fn mpirun_compares_algorithms_on_a_scenario() {
    let folder = tempfile::tempdir().unwrap();
    let scenario = "fabric = { hosts = 4, link_rate = '20Mbps' }\n\
        job = [{ name = 'in', kind = 'incast', from = '1-3', to = 0, size = '64KiB' }]";
    fs::write(folder.path().join("s.toml"), scenario).unwrap();
    let flags =
        format!("exec --realtime -- {MPIRUN} rocecc-allreduce --scenario s.toml --cc none,swift");
    let said = output(Command::new(LAB).args(flags.split(' ')).current_dir(&folder));
    assert!(said.contains("swift against none"));
}

/// Slurm is only unpacked in the guest, since installing it would start its services on the host.
fn folder_with_slurm() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut apt = Command::new("apt-get");
    let plan = output(apt.args(
        "install --simulate --no-install-recommends slurmctld slurmd slurm-client".split(' '),
    ));
    let missing: Vec<_> =
        plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next()).collect();
    if !missing.is_empty() {
        output(
            Command::new("apt-get").args(["-qq", "download"]).args(missing).current_dir(&folder),
        );
    }
    folder
}

#[test]
#[ignore = "slow"]
fn srun_launches_the_allreduce() {
    let slurm = guest_script("slurm.sh");
    assert_launches(folder_with_slurm().path(), &[slurm.to_str().unwrap(), "srun", "-n4"]);
}

#[test]
#[ignore = "slow"]
fn one_line_of_slurms_config_paces_every_job() {
    let (mut lab, folder) = (Command::new(LAB), folder_with_slurm());
    let build = "apt-get -qq download libslurm-dev && dpkg-deb -x libslurm-dev*.deb headers && \
                 rm libslurm-dev*.deb && cc -shared -fPIC -Iheaders/usr/include -o container.so \"$0\"";
    output(
        Command::new("sh")
            .args(["-c", build])
            .arg(guest_script("container.c"))
            .current_dir(&folder),
    );
    lab.args(["exec", "--"]).arg(guest_script("slurm-site.sh"));
    output(lab.arg(deb()).current_dir(&folder));
}

#[test]
#[ignore = "slow"]
fn the_rpm_installs_into_an_empty_root_and_runs_on_glibc_2_28() {
    output(Command::new(repository().join("packaging/tests/empty-root.sh")).arg(rpm()));
}

#[test]
#[ignore = "slow"]
fn an_api_server_accepts_the_chart_and_its_commands_pace_the_example_job() {
    let folder = tempfile::tempdir().unwrap();
    output(Command::new(repository().join("packaging/tests/chart.sh")).current_dir(&folder));
    let (mut lab, image) = (Command::new(LAB), folder.path().join("image"));
    output(Command::new("dpkg-deb").arg("--extract").arg(deb()).arg(&image));
    lab.args(["exec", "--no-daemons", "--"]).arg(guest_script("pods.sh"));
    output(lab.arg(image).current_dir(&folder));
}
