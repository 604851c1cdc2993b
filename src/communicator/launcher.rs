//! Finding this process's rank in its launcher's environment, without linking MPI.

use super::Error;
use std::collections::HashMap;

/// Environment variables. A blank one counts as unset.
#[derive(Debug, Clone, Default)]
pub struct Variables(HashMap<String, String>);

impl Variables {
    pub fn from_env() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        std::env::vars_os().filter_map(text).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn number(&self, name: &str) -> Result<Option<usize>, Error> {
        let parse = |text: &str| {
            text.parse()
                .map_err(|_| Error::Usage(format!("{name}={text:?} must be a whole number")))
        };
        self.get(name).map(parse).transpose()
    }
}

impl FromIterator<(String, String)> for Variables {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(pairs: I) -> Self {
        Self(pairs.into_iter().collect())
    }
}

/// This process's place in its job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Launch {
    pub rank: usize,
    pub ranks: usize,
    /// The rank among those on this host.
    pub local_rank: usize,
    /// Who said so.
    pub source: &'static str,
    /// Rank 0's host, if that is known.
    pub master: Option<String>,
    /// Tells this launch from others in the same job.
    pub instance: String,
}

struct Launcher {
    name: &'static str,
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    local_ranks: &'static str,
    instance: &'static str,
}

/// Slurm comes last, because the others inherit its variables when they run inside its jobs. Its
/// size is the step's, since a batch script has a rank but is no step.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun",
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_ranks: "LOCAL_WORLD_SIZE",
        instance: "MASTER_PORT",
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        instance: "PMIX_NAMESPACE",
    },
    Launcher {
        name: "PMI",
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: "MPI_LOCALNRANKS",
        instance: "",
    },
    Launcher {
        name: "Slurm",
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_ranks: "",
        instance: "SLURM_STEP_ID",
    },
];

impl Launch {
    /// A rank that the user states.
    pub fn given(rank: usize, ranks: usize, source: &'static str, variables: &Variables) -> Self {
        let master = variables.get("ROCECC_MASTER").or(variables.get("MASTER_ADDR"));
        let master = master.or((ranks == 1).then_some("localhost")).map(str::to_owned);
        Self { rank, ranks, local_rank: 0, source, master, instance: String::new() }
    }

    /// A lone rank if no launcher has left its variables.
    pub fn detect(variables: &Variables) -> Result<Self, Error> {
        for launcher in &LAUNCHERS {
            if variables.get(launcher.rank).is_some()
                && let Some(ranks) = variables.number(launcher.ranks)?
                && let Some(rank) = variables.number(launcher.rank)?
            {
                return launcher.launch(rank, ranks, variables);
            }
        }
        if let Some(rank) = variables.get("PMIX_RANK") {
            return Err(Error::Usage(format!(
                "PMIX_RANK={rank} comes without the number of ranks: set RANK and WORLD_SIZE"
            )));
        }
        Ok(Self::given(0, 1, "no launcher", variables))
    }
}

impl Launcher {
    fn launch(&self, rank: usize, ranks: usize, variables: &Variables) -> Result<Launch, Error> {
        let mut launch = Launch::given(rank, ranks, self.name, variables);
        // With srun's PMI plugins the rank comes from PMI, but the rest from Slurm.
        let local_rank = variables.number(self.local_rank)?;
        launch.local_rank = local_rank.or(variables.number("SLURM_LOCALID")?).unwrap_or(0);
        launch.instance = variables.get(self.instance).unwrap_or_default().to_owned();
        let is_one_host = variables.number(self.local_ranks)? == Some(ranks);
        // Under mpirun, only the helpers on other hosts are a step, and its list lacks the first.
        let nodes = if local_rank.is_some() && self.name != "Slurm" { "JOB" } else { "STEP" };
        launch.master = (launch.master.or(is_one_host.then(|| "localhost".to_owned())))
            .or_else(|| first_host(variables.get(&format!("SLURM_{nodes}_NODELIST"))?));
        Ok(launch)
    }
}

/// The first name in a Slurm host list such as `rack[1-2]n[001,007-015],b2`.
fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, tail) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        host += plain;
        let Some(ranges) = tail.strip_prefix('[') else {
            return (!host.is_empty()).then_some(host);
        };
        let (ranges, after) = ranges.split_once(']')?;
        host += ranges.split([',', '-']).next()?;
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn detect(environment: &str) -> Result<String, Error> {
        let pairs = environment.split_whitespace().filter_map(|pair| pair.split_once('='));
        let it = Launch::detect(&pairs.map(|(name, value)| (name.into(), value.into())).collect())?;
        let master = it.master.unwrap_or_default();
        Ok(format!("{} {}/{} local {} at {master}", it.source, it.rank, it.ranks, it.local_rank))
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=n[08-11]";
        let step = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 \
                    SLURM_STEP_NODELIST=r[1-2]n[007-015,020],b2 SLURM_JOB_NODELIST=n[08-11]";
        let mpi = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=3";
        let torch = "RANK=2 WORLD_SIZE=16 LOCAL_RANK=2 MASTER_ADDR=head";
        for (environment, expected) in [
            (batch.to_owned(), "no launcher 0/1 local 0 at localhost"),
            (step.to_owned(), "Slurm 5/8 local 1 at r1n007"),
            (format!("{step} PMI_RANK=5 PMI_SIZE=8"), "PMI 5/8 local 1 at r1n007"),
            (format!("{step} {mpi}"), "Open MPI 3/4 local 3 at n08"),
            (format!("{mpi} OMPI_COMM_WORLD_LOCAL_SIZE=4"), "Open MPI 3/4 local 3 at localhost"),
            (mpi.to_owned(), "Open MPI 3/4 local 3 at "),
            (format!("{step} {torch}"), "torchrun 2/16 local 2 at head"),
        ] {
            assert_eq!(detect(&environment).unwrap(), expected);
        }
        assert!(detect("RANK=x WORLD_SIZE=2").unwrap_err().to_string().contains("RANK=\"x\""));
        assert!(detect("PMIX_RANK=1").is_err());
    }

    proptest! {
        #![proptest_config(rocecc_core::testing::seeded(512))]

        #[test]
        fn a_first_host_is_one_name(list in "[a-c0-9é,\\[\\]-]{0,16}") {
            prop_assert!(first_host(&list).is_none_or(|host| !host.is_empty() && !host.contains(',')));
        }
    }
}
