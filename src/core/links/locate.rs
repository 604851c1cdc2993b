//! From all devices' surveys to the faulty links.
//!
//! Each bad path offers the links that could explain it. Links that sound paths cross are struck
//! out, and the one that explains most is named, again and again. Where several explain exactly the
//! same paths, as the two trunks between two racks do, they are named together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use serde::Serialize;

use super::{PathState, PeerSpeed, Survey};
use crate::keyword_enum;

/// A path is lossy with so many gaps, and sound with none in so many probes.
pub(super) const LOSSY: (u16, u16) = (2, 200);
/// A link is lossy only with so many gaps on all of its paths.
const LEAST_GAPS: u32 = 4;
/// A path is slow from this slowdown and this relative time. Under that slowdown it is sound.
/// A quarter of the rate gives 4 or more, and ACKs that wait at a slow trunk can give 3.
pub(super) const SLOW: (f32, f32) = (3.5, 1.3);
/// A few posts can all meet a queue, so a slow trunk needs so many paths, with so many posts in all.
const LEAST_SLOW: (usize, u64) = (3, 24);
/// So many slow paths count as one, if a fault beside them may be the cause.
const BESIDE_FAULT: usize = 4;
/// What is slow also has so many times the slowdown of the best that it is compared with.
const CONTRAST: f32 = 2.0;
/// A host's link is not slow if it has carried this much of its rate.
const CARRIED: f32 = 0.45;
/// A port with this load has a queue of its own making.
const FULL: f32 = 0.75;
/// A peer is slow on so many paths only if one end's own link is.
const MANY_PATHS: usize = 4;
/// One sound path across a link outweighs so many bad ones.
const SOUND_WEIGHT: usize = 3;
/// A switch is named in place of its links if it explains so many times as much as any of them.
const WHOLE_SWITCH: usize = 3;

keyword_enum! {
    pub enum Fault {
        Silent = "silent",
        Lossy = "lossy",
        Slow = "slow",
    }
}

pub struct Surveyed<'a> {
    pub addresses: &'a [IpAddr],
    pub survey: &'a Survey,
    /// The share of its link's rate that its port carries now in the busier direction, paced or not.
    pub port_load: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FaultyLink {
    pub fault: Fault,
    /// The link's ends: two switches, or a host and its switch. A switch that did not answer is
    /// missing. More ends than two mean that one of the links between them is faulty.
    pub switches: Vec<IpAddr>,
    /// By their places among the surveyed devices.
    #[serde(skip)]
    pub hosts: Vec<usize>,
    /// False if it is one of several, or an end is not known.
    pub is_certain: bool,
    /// The share of probes that was lost, and the least time of a post over that at the link's rate.
    pub loss: Option<f32>,
    pub slowdown: Option<f32>,
    /// The bad paths that it explains: the device, its peer, and the source port unless it is all.
    #[serde(skip)]
    pub paths: Vec<(usize, IpAddr, Option<u16>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// The lower address first.
    Trunk(IpAddr, IpAddr),
    /// A device's own link.
    Access(usize),
    /// A link of this switch whose other end did not answer.
    Beyond(IpAddr),
    /// Where switches answer from each port's own address, this is the one link into that port.
    Switch(IpAddr),
    /// No switch of the trunks answered.
    Unknown,
}

fn trunk(a: IpAddr, b: IpAddr) -> Place {
    Place::Trunk(a.min(b), a.max(b))
}

/// For each place, how long ago each path across it was seen to be sound.
type Sound = BTreeMap<Place, Vec<f32>>;

/// One bad path, or all paths to a peer.
struct Symptom<'a> {
    from: usize,
    peer: IpAddr,
    path: Option<&'a PathState>,
    slowdown: Option<f32>,
    places: BTreeSet<Place>,
    /// Its connection or its rack has a link that has been named.
    is_beside_fault: bool,
}

impl Symptom<'_> {
    /// Its acknowledgements take another path, which may cross any link of its two racks.
    fn shares_rack_with(&self, link: &FaultyLink) -> bool {
        let switches = self.path.map_or(&[][..], |path| &path.examined.switches);
        let mut racks = [switches.first(), switches.last()].into_iter().flatten().flatten();
        racks.any(|rack| link.switches.contains(rack))
    }
}

struct Fabric<'a> {
    devices: &'a [Surveyed<'a>],
    by_address: HashMap<IpAddr, usize>,
}

impl<'a> Fabric<'a> {
    fn paths(&self) -> impl Iterator<Item = (usize, &'a PathState)> {
        let devices = self.devices.iter().enumerate();
        devices
            .flat_map(|(index, device)| device.survey.paths.iter().map(move |path| (index, path)))
    }

    fn peers(&self) -> impl Iterator<Item = (usize, &'a PeerSpeed)> {
        let devices = self.devices.iter().enumerate();
        devices
            .flat_map(|(index, device)| device.survey.peers.iter().map(move |peer| (index, peer)))
    }

    fn ends(&self, from: usize, peer: IpAddr) -> impl Iterator<Item = Place> {
        [from].into_iter().chain(self.by_address.get(&peer).copied()).map(Place::Access)
    }

    /// All that a path which reaches its peer crosses.
    fn crossed(&self, from: usize, path: &PathState) -> BTreeSet<Place> {
        let switches = &path.examined.switches;
        let trunks = switches.windows(2).map(|pair| match *pair {
            [Some(a), Some(b)] => trunk(a, b),
            _ => Place::Unknown,
        });
        let named = switches.iter().flatten().map(|&switch| Place::Switch(switch));
        let untraced = (!path.examined.is_complete).then_some(Place::Unknown);
        trunks.chain(named).chain(untraced).chain(self.ends(from, path.peer)).collect()
    }

    /// Where a silent path ends, by comparison with one to the same peer that does not.
    fn break_in(&self, from: usize, path: &PathState) -> BTreeSet<Place> {
        let others = || self.devices[from].survey.paths.iter().filter(|it| it.peer == path.peer);
        let reached = &path.examined.switches;
        let Some(sound) =
            others().filter(|it| it.examined.probes > 0).max_by_key(|it| it.examined.is_complete)
        else {
            // A peer that was not read may be off, or have no daemon.
            let is_dead =
                others().count() >= MANY_PATHS && self.by_address.contains_key(&path.peer);
            let ends = self.ends(from, path.peer).skip(usize::from(!reached.is_empty()));
            return ends.filter(|_| is_dead).collect();
        };
        let whole = &sound.examined.switches;
        match (reached.last(), whole.last()) {
            (Some(&Some(last)), Some(&Some(end)))
                if sound.examined.is_complete && reached.len() + 1 == whole.len() =>
            {
                [trunk(last, end), Place::Switch(end)].into()
            }
            // The next switch would have answered.
            (Some(&Some(last)), _) if whole.get(reached.len()).is_some_and(Option::is_some) => {
                [Place::Beyond(last)].into()
            }
            _ => [Place::Unknown].into(),
        }
    }

    fn symptoms(
        &self,
        is_bad: impl Fn(usize, &PathState) -> bool,
        places: impl Fn(usize, &PathState) -> BTreeSet<Place>,
    ) -> Vec<Symptom<'a>> {
        let bad = self.paths().filter(|&(from, path)| is_bad(from, path));
        bad.map(|(from, path)| Symptom {
            from,
            peer: path.peer,
            path: Some(path),
            slowdown: path.slowdown,
            places: places(from, path),
            is_beside_fault: false,
        })
        .collect()
    }

    /// `age_if_sound` says how old the evidence for a sound path is.
    fn sound(&self, age_if_sound: impl Fn(&PathState) -> Option<f32>) -> Sound {
        let mut sound = Sound::new();
        for (from, path) in self.paths().filter(|(_, path)| path.examined.probes > 0) {
            let Some(age) = age_if_sound(path) else { continue };
            self.crossed(from, path)
                .into_iter()
                .for_each(|it| sound.entry(it).or_default().push(age));
        }
        sound.remove(&Place::Unknown);
        sound
    }

    fn silent(&self) -> Vec<FaultyLink> {
        let is_bad = |_, path: &PathState| path.is_silent();
        let mut symptoms = self.symptoms(is_bad, |from, path| self.break_in(from, path));
        // The trace from the other side names the far end.
        let trunks = BTreeSet::from_iter(symptoms.iter().flat_map(|it| it.places.clone()));
        for symptom in &mut symptoms {
            if let Some(&Place::Beyond(last)) = symptom.places.first() {
                let is_its =
                    |it: &&Place| matches!(it, Place::Trunk(a, b) if last == *a || last == *b);
                symptom.places.extend(trunks.iter().filter(is_its));
            }
        }
        self.cover(Fault::Silent, symptoms, &self.sound(|path| Some(path.age_s)), |_| true)
    }

    fn lossy(&self) -> Vec<FaultyLink> {
        let symptoms =
            self.symptoms(|_, path| path.is_lossy(), |from, path| self.crossed(from, path));
        let sound = self.sound(|path| {
            (path.examined.gaps == 0 && path.examined.probes >= LOSSY.1).then_some(path.age_s)
        });
        self.cover(Fault::Lossy, symptoms, &sound, |bad| {
            total(bad, |it| it.examined.gaps) >= LEAST_GAPS
        })
    }

    /// A path that loses packets is slow too, so those across `lossy` links say nothing here.
    fn slow_trunks(&self, lossy: &[FaultyLink], silent: &[FaultyLink]) -> Vec<FaultyLink> {
        let is_bad = |from: usize, path: &PathState| {
            let crosses = |link: &FaultyLink| {
                link.switches.iter().all(|&it| path.examined.switches.contains(&Some(it)))
            };
            let best = self.devices[from].survey.peers.iter().find(|it| it.peer == path.peer);
            path.examined.probes > 0
                && path.examined.gaps == 0
                && path.is_slow()
                && best.is_some_and(|best| path.slowdown >= Some(best.slowdown * CONTRAST))
                && !lossy.iter().any(crosses)
        };
        let trunks = |from, path: &PathState| {
            self.crossed(from, path)
                .into_iter()
                .filter(|it| !matches!(it, Place::Access(_)))
                .collect()
        };
        // A slowdown is from a path's latest traffic, however old its exam is.
        let sound = self.sound(|path| (path.slowdown? < SLOW.0).then_some(0.0));
        // The more trunks there are, the more slow paths meet on one of them by chance.
        let seen =
            self.sound(|_| Some(0.0)).into_keys().filter(|it| matches!(it, Place::Trunk(..)));
        let least_paths = LEAST_SLOW.0.max(seen.count().max(1).ilog2() as usize);
        // Pauses, and late or lost acknowledgements, slow the other paths of a faulty link's rack too.
        let is_enough = |bad: &[&Symptom<'_>]| {
            let apart = bad.iter().filter(|it| !it.is_beside_fault).count();
            apart.max(bad.len() / BESIDE_FAULT) >= least_paths
                && bad.iter().filter_map(|it| it.path).map(|it| u64::from(it.posts)).sum::<u64>()
                    >= LEAST_SLOW.1
        };
        let mut symptoms = self.symptoms(is_bad, trunks);
        for symptom in &mut symptoms {
            symptom.is_beside_fault =
                lossy.iter().chain(silent).any(|link| symptom.shares_rack_with(link));
        }
        self.cover(Fault::Slow, symptoms, &sound, is_enough)
    }

    /// All paths to and from a slow host are slow alike, so peers are compared with each other.
    fn slow_hosts(&self) -> Vec<FaultyLink> {
        let mut loads = Vec::from_iter(self.devices.iter().map(|it| [0.0, 0.0, it.port_load]));
        for (from, speed) in self.peers() {
            loads[from][0] += speed.load;
            self.by_address.get(&speed.peer).into_iter().for_each(|&to| loads[to][1] += speed.load);
        }
        let has_carried = |place: &Place| matches!(*place, Place::Access(it) if loads[it].iter().any(|&it| it >= CARRIED));
        let best = self.peers().map(|it| it.1.slowdown).fold(f32::INFINITY, f32::min);
        let (mut symptoms, mut fast) = (Vec::new(), BTreeSet::new());
        for (from, speed) in self.peers() {
            let places = BTreeSet::from_iter(self.ends(from, speed.peer));
            if speed.slowdown < SLOW.0.max(best * CONTRAST) {
                fast.extend(places);
            } else if places.len() == 2 && self.is_alone(from, speed, &loads) {
                let places = places.into_iter().filter(|it| !has_carried(it)).collect();
                symptoms.push(Symptom {
                    from,
                    peer: speed.peer,
                    path: None,
                    slowdown: Some(speed.slowdown),
                    is_beside_fault: false,
                    places,
                });
            }
        }
        // No post can outrun a link, so one fast connection is proof.
        symptoms.iter_mut().for_each(|it| it.places.retain(|place| !fast.contains(place)));
        let paths = |it: &Symptom<'_>| {
            self.devices[it.from]
                .survey
                .peers
                .iter()
                .find(|speed| speed.peer == it.peer)
                .map_or(0, |it| it.paths)
        };
        self.cover(Fault::Slow, symptoms, &Sound::new(), |bad| {
            bad.len() > 1 || paths(bad[0]) >= MANY_PATHS
        })
    }

    /// Whether neither port of the connection is so full, in its direction, as to explain its speed.
    fn is_alone(&self, from: usize, speed: &PeerSpeed, loads: &[[f32; 3]]) -> bool {
        let to = self.by_address.get(&speed.peer).map_or(0.0, |&to| loads[to][1].max(loads[to][2]));
        loads[from][0].max(loads[from][2]).max(to) < FULL
    }

    fn cover(
        &self,
        fault: Fault,
        mut symptoms: Vec<Symptom<'_>>,
        sound: &Sound,
        is_enough: impl Fn(&[&Symptom<'_>]) -> bool,
    ) -> Vec<FaultyLink> {
        let mut links = Vec::<FaultyLink>::new();
        loop {
            let mut explained = BTreeMap::<Place, Vec<usize>>::new();
            for (index, symptom) in symptoms.iter().enumerate() {
                symptom.places.iter().for_each(|&it| explained.entry(it).or_default().push(index));
            }
            let bad = |indices: &[usize]| Vec::from_iter(indices.iter().map(|&it| &symptoms[it]));
            let is_named = |switch| links.iter().any(|it| it.switches.contains(&switch));
            let score = |(&place, indices): (&Place, &Vec<usize>)| {
                // The place may have failed since an exam that is older than all of its bad paths'.
                let ages = indices.iter().filter_map(|&it| Some(symptoms[it].path?.age_s));
                let onset = ages.fold(0.0, f32::max);
                let sound =
                    sound.get(&place).into_iter().flatten().filter(|&&age| age <= onset).count();
                let left = indices.len().checked_sub(SOUND_WEIGHT * sound);
                let left = left.filter(|&left| left > 0 && is_enough(&bad(indices)))?;
                let rank = match place {
                    Place::Trunk(..) | Place::Access(_) => (left, 2),
                    // The pauses of a slow link slow all of its switch's others.
                    Place::Switch(it) if fault == Fault::Slow && is_named(it) => return None,
                    Place::Switch(_) if sound > 0 || left < WHOLE_SWITCH => {
                        return None;
                    }
                    Place::Switch(_) => (left / WHOLE_SWITCH + 1, 1),
                    Place::Beyond(_) | Place::Unknown => (left, 0),
                };
                Some((rank, place))
            };
            let scores = Vec::from_iter(explained.iter().filter_map(score));
            let Some(&(rank, best)) = scores.iter().max() else { return links };
            let tied =
                scores.iter().filter(|it| it.0 == rank && explained[&it.1] == explained[&best]);
            let link =
                self.describe(fault, &Vec::from_iter(tied.map(|it| it.1)), &bad(&explained[&best]));
            let affected =
                BTreeSet::from_iter(bad(&explained[&best]).iter().map(|it| (it.from, it.peer)));
            symptoms.retain(|symptom| !symptom.places.contains(&best));
            for it in &mut symptoms {
                it.is_beside_fault |=
                    affected.contains(&(it.from, it.peer)) || it.shares_rack_with(&link);
            }
            links.push(link);
        }
    }

    fn describe(&self, fault: Fault, places: &[Place], bad: &[&Symptom<'_>]) -> FaultyLink {
        let (mut switches, mut hosts) = (BTreeSet::new(), Vec::new());
        for &place in places {
            match place {
                Place::Trunk(a, b) => switches.extend([a, b]),
                Place::Beyond(switch) | Place::Switch(switch) => switches.extend([switch]),
                Place::Access(host) => {
                    hosts.push(host);
                    switches.extend(self.rack_of(host));
                }
                Place::Unknown => {
                    let ends = bad
                        .iter()
                        .flat_map(|it| [Some(it.from), self.by_address.get(&it.peer).copied()]);
                    switches.extend(ends.flatten().filter_map(|host| self.rack_of(host)));
                }
            }
        }
        let lost =
            total(bad, |it| it.examined.gaps) as f32 / total(bad, |it| it.examined.probes) as f32;
        FaultyLink {
            fault,
            switches: switches.into_iter().collect(),
            hosts,
            is_certain: matches!(places, [Place::Trunk(..) | Place::Access(_)]),
            loss: (fault == Fault::Lossy).then_some(lost),
            slowdown: bad
                .iter()
                .filter_map(|it| it.slowdown)
                .reduce(f32::min)
                .filter(|_| fault == Fault::Slow),
            paths: bad
                .iter()
                .map(|it| (it.from, it.peer, it.path.map(|it| it.source_port)))
                .collect(),
        }
    }

    /// The first switch of a device's traces, or the last of those that reached it.
    fn rack_of(&self, host: usize) -> Option<IpAddr> {
        let own =
            self.devices[host].survey.paths.iter().find_map(|it| *it.examined.switches.first()?);
        let toward = || {
            self.paths().map(|it| it.1).filter(|it| {
                it.examined.is_complete && self.by_address.get(&it.peer) == Some(&host)
            })
        };
        own.or_else(|| toward().find_map(|it| *it.examined.switches.last()?))
    }
}

fn total(bad: &[&Symptom<'_>], count: fn(&PathState) -> u16) -> u32 {
    bad.iter().filter_map(|it| it.path).map(|path| u32::from(count(path))).sum()
}

pub fn locate(devices: &[Surveyed<'_>]) -> Vec<FaultyLink> {
    let addresses = devices
        .iter()
        .enumerate()
        .flat_map(|(index, it)| it.addresses.iter().map(move |&it| (it, index)));
    let fabric = Fabric { devices, by_address: addresses.collect() };
    let (mut links, lossy) = (fabric.silent(), fabric.lossy());
    let mut slow = [fabric.slow_trunks(&lossy, &links), fabric.slow_hosts()].concat();
    links.extend(lossy);
    // A host whose link loses packets is slow for that reason.
    slow.retain(|slow| {
        !links.iter().any(|link| link.hosts.iter().any(|it| slow.hosts.contains(it)))
    });
    [links, slow].concat()
}
