//! The users that rules name, and what is doubtful about a config.

use nix::unistd::User;
use rocecc_client::config::Config;
use rocecc_client::settings::{Rule, Settings};
use rocecc_core::control::rule::Rules;
use rocecc_core::wire::TrafficClass;

/// Leaves out each rule whose user does not exist, and says so. It may ask over the network.
pub fn resolve(rules: &[Rule]) -> (Rules, Vec<String>) {
    let (mut resolved, mut problems) = (Rules::default(), Vec::new());
    for rule in rules {
        match rule.user.as_deref().map(uid_of).transpose() {
            Ok(uid) => resolved.0.push((rule.clone(), uid)),
            Err(problem) => problems.push(problem),
        }
    }
    problems.dedup();
    (resolved, problems)
}

fn uid_of(user: &str) -> Result<u32, String> {
    let by_name = || Some(User::from_name(user).ok()??.uid.as_raw());
    user.parse().ok().or_else(by_name).ok_or_else(|| format!("there is no user {user:?}"))
}

/// What a valid config asks for in vain, or to its own harm.
pub fn warnings(config: &Config) -> Vec<String> {
    describe(config, &config.settings(), resolve(&config.policy).1)
}

/// [`warnings`], given the settings in force and the problems that [`resolve`] found.
pub fn describe(config: &Config, settings: &Settings, problems: Vec<String>) -> Vec<String> {
    let rules = problems.into_iter().map(|problem| format!("a rule is ignored: {problem}"));
    let classes = config.traffic_class.iter().chain(config.classes.iter().flatten());
    let marked = classes.map(|&class| TrafficClass(class)).filter(|class| class.is_marked());
    let marked = marked.map(|class| {
        format!("the low bits of class {} say \"congested\"; use {}", class.0, class.with_ect().0)
    });
    let weights = settings.policy.iter().find_map(|it| it.warning(settings.cc, settings.max_rate));
    rules.chain(marked).chain(weights).collect()
}
