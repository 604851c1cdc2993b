//! The name of the job that this process belongs to.

use nix::unistd::{Uid, User};
pub use rocecc_core::control::rule::MAX_JOB_NAME;

/// In order of preference: the user's choice, then the ids that schedulers and launchers give.
const VARIABLES: [&str; 7] = [
    "ROCECC_JOB",
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
];

/// `ROCECC_JOB`, else the launcher's job id, else `user/program`.
pub fn job_name() -> String {
    let given = VARIABLES.iter().filter_map(|name| std::env::var(name).ok());
    // torchrun's id is "none" unless the user sets one.
    let mut given = given.filter(|value| !matches!(value.trim(), "" | "none"));
    clean_job_name(&given.next().unwrap_or_else(user_and_program))
}

fn user_and_program() -> String {
    let uid = Uid::current();
    let user = User::from_uid(uid).ok().flatten();
    let user = user.map_or_else(|| uid.to_string(), |user| user.name);
    let program = std::env::current_exe().unwrap_or_default();
    format!("{user}/{}", program.file_name().unwrap_or_default().display())
}

/// A name that is safe to print on a terminal or in a log.
pub fn clean_job_name(name: &str) -> String {
    let printable = |c: char| if c.is_control() { '?' } else { c };
    name.trim().chars().take(MAX_JOB_NAME).map(printable).collect()
}
