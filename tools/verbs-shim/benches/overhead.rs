//! What `rocecc run` costs `ib_write_bw` and `ibv_rc_pingpong` on Soft-RoCE, in the lab.

#[expect(dead_code, reason = "nothing is compiled here")]
#[path = "../tests/support/mod.rs"]
mod support;

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest/overhead.sh");
    let mut lab = std::process::Command::new(support::built("rocecc-lab"));
    lab.args(["exec", "--", "bash", script]);
    lab.current_dir(support::folder("overhead"));
    print!("{}", support::output(lab.env_remove("LD_LIBRARY_PATH")));
}
