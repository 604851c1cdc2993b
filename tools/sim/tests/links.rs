//! Faulty links in a simulated fabric, found by the daemons' own code and `rocecc doctor`'s.

use std::net::{IpAddr, Ipv4Addr};

use rocecc_core::cc::Name;
use rocecc_core::host::Host;
use rocecc_core::links::{Fault, Survey, Surveyed, locate};
use rocecc_core::units::Time;
use rocecc_model::fabric::hpcc_address;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Observer, simulate};

/// The most traffic that the daemons may see.
const SECONDS: f64 = 5.0;

#[derive(Default)]
struct Surveys(Vec<Survey>);

impl Observer for Surveys {
    fn daemon_ends(&mut self, _: usize, daemon: &mut Host<u32>, now: Time) {
        self.0.push(daemon.survey(now));
    }
}

fn address(node: usize) -> IpAddr {
    Ipv4Addr::from(hpcc_address(node as u32)).into()
}

/// As many spines as a rack has hosts.
#[derive(Clone, Copy)]
struct Clos {
    racks: usize,
    spines: usize,
}

/// A fault, and the rack and the spine of its trunk.
type Trunk = (Fault, usize, usize);

impl Clos {
    fn hosts(self) -> usize {
        self.racks * self.spines
    }

    /// Rings of four, each hop of which leaves its rack. They send 6 MiB a host ten times.
    fn jobs(self) -> String {
        let ring = |first: usize| {
            let (place, group) = (first % self.spines, first / self.spines);
            let host = |nth| (4 * group + nth + place) % self.racks * self.spines + place;
            format!(
                "[[job]]\nname = 'ring{first}'\nkind = 'allreduce'\nhosts = {:?}\nsize = '4MiB'\n\
                 iterations = 10\ncompute = '450ms'\njitter = '100us'\n",
                [0, 1, 2, 3].map(host)
            )
        };
        (0..self.hosts() / 4).map(ring).collect()
    }

    fn finds(self, trunks: &[Trunk], seed: u64) {
        let (Self { racks, spines }, hosts) = (self, self.hosts());
        let mut text = format!(
            "[fabric]\ntopology = 'clos'\nhosts = {hosts}\ntors = {racks}\nspines = {spines}\n\
             link_rate = '400G'\n[host]\nprogram = 'unmodified'\nfirmware = 'connectx'\n{}",
            self.jobs()
        );
        for (fault, rack, spine) in trunks {
            let damage = match fault {
                Fault::Slow => "rate = '100G'",
                Fault::Lossy => "loss = 0.02",
                Fault::Silent => "loss = 1\nat = '700ms'",
            };
            text += &format!("[[fault]]\nlink = ['tor{rack}', 'spine{spine}']\n{damage}\n");
        }
        let (scenario, mut surveys) =
            (Scenario::from_text("links", &text, &[]).unwrap(), Surveys::default());
        let run = simulate(&scenario, Name::Swift, seed, &mut surveys).unwrap();
        let seconds = run
            .jobs
            .iter()
            .map(|job| job.iterations_us.iter().sum::<f64>() / 1e6)
            .fold(0.0, f64::max);
        assert!(
            seconds <= SECONDS && !run.extra.contains_key("refused_traces"),
            "{seconds} s, {:?}",
            run.extra
        );

        let addresses = Vec::from_iter((0..hosts).map(|host| [address(host)]));
        let devices = addresses.iter().zip(&surveys.0).map(|(addresses, survey)| Surveyed {
            addresses,
            survey,
            port_load: 0.0,
        });
        let links = locate(&Vec::from_iter(devices));
        let found =
            Vec::from_iter(links.iter().map(|it| (it.fault, it.switches.clone(), it.is_certain)));
        println!("seed {seed}, {hosts} hosts, {seconds:.2} s: {found:?}");
        let name = |&(fault, rack, spine): &Trunk| {
            (fault, vec![address(hosts + rack), address(hosts + racks + spine)], true)
        };
        assert!(
            found.len() == trunks.len() && trunks.iter().all(|it| found.contains(&name(it))),
            "{trunks:?}"
        );
    }
}

const SMALL: Clos = Clos { racks: 4, spines: 4 };

#[test]
fn a_healthy_fabric_has_no_faulty_link() {
    SMALL.finds(&[], 1);
}

#[test]
fn a_slow_trunk_is_named() {
    SMALL.finds(&[(Fault::Slow, 1, 2)], 1);
}

#[test]
fn a_lossy_trunk_is_named() {
    SMALL.finds(&[(Fault::Lossy, 2, 0)], 1);
}

#[test]
fn a_silent_trunk_is_named() {
    SMALL.finds(&[(Fault::Silent, 3, 1)], 1);
}

#[test]
#[ignore = "slow"]
fn two_faulty_trunks_among_1024_hosts_are_both_named() {
    let large = Clos { racks: 32, spines: 32 };
    large.finds(&[(Fault::Slow, 5, 9), (Fault::Lossy, 20, 30)], 1);
    large.finds(&[(Fault::Slow, 7, 3), (Fault::Slow, 8, 4)], 2);
    large.finds(&[(Fault::Lossy, 0, 11), (Fault::Lossy, 2, 11)], 3);
}
