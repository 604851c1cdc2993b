use proptest::prelude::*;

use super::circle::{Beat, Circle, is_compatible};
use super::contention::{Bottleneck, User};
use super::*;
use rocecc_core::testing::seeded;

/// Each is (period, length) in microseconds.
fn circle(beats: &[(u64, u64)]) -> Circle {
    let beat = |&(period, length): &(u64, u64)| Beat {
        period: Span::micros(period),
        length: Span::micros(length),
    };
    Circle::new(&beats.iter().map(beat).collect::<Vec<_>>()).unwrap()
}

/// A link that each of `jobs` fills by itself.
fn link(jobs: &[usize]) -> Bottleneck {
    let user = |&job: &usize| User { job, demand: 1.0, connections: 1 };
    Bottleneck { port: 0, alike: 0, users: jobs.iter().map(user).collect() }
}

fn best_score(circle: &Circle, links: &[Bottleneck]) -> f64 {
    circle.score(links, &circle.best_offsets(links))
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value - expected).abs() <= tolerance * expected, "{value} is not {expected}");
}

#[test]
fn scores_match_those_worked_by_hand() {
    let links = [link(&[0, 1])];
    for (beats, in_phase, best) in [
        ([(40, 10), (60, 10)], 11.0 / 12.0, 1.0),
        ([(20, 12), (20, 12)], 0.4, 0.8),
        ([(40, 10), (50, 10)], 0.95, 0.95),
    ] {
        let circle = circle(&beats);
        assert_near(circle.score(&links, &[Span::ZERO; 2]), in_phase, 1e-6);
        assert_near(best_score(&circle, &links), best, 1e-6);
    }
    let offsets = circle(&[(40, 10), (60, 10)]).best_offsets(&links);
    assert_eq!(offsets, [Span::ZERO, Span::micros(10)]);
}

#[test]
fn periods_that_nearly_divide_are_padded() {
    let circle = circle(&[(393, 170), (783, 170)]);
    assert_eq!(circle.length, Span::micros(786));
    assert_eq!(circle.turns, [2, 1]);
}

#[test]
fn a_job_has_one_offset_for_all_its_links() {
    let circle = circle(&[(20, 10); 3]);
    let chain = [link(&[0, 1]), link(&[1, 2])];
    assert!(is_compatible(best_score(&circle, &chain)));
    let triangle = [link(&[0, 1]), link(&[1, 2]), link(&[0, 2])];
    assert!(!is_compatible(best_score(&circle, &triangle)));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn two_jobs_fit_exactly_when_their_phases_fit_the_common_divisor(
        (turns, other_turns) in prop::sample::select(vec![(1, 1), (1, 2), (1, 5), (2, 3), (3, 4)]),
        length in 1..100u64,
        other_length in 1..100u64,
    ) {
        let circle = circle(&[(100 * turns, length), (100 * other_turns, other_length)]);
        let fits = is_compatible(best_score(&circle, &[link(&[0, 1])]));
        prop_assert_eq!(fits, length + other_length <= 100);
    }
}

/// Jobs across a trunk with no delay, each with its compute in microseconds and further keys. Alone,
/// each communicates for 10 ms.
fn plan_of(jobs: &[(u64, &str)]) -> Result<Plan, Error> {
    let mut text = format!(
        "[fabric]\ntopology = 'dumbbell'\nhosts = {}\nlink_rate = '102Gbps'\nlink_delay = '0ns'\n",
        2 * jobs.len()
    );
    for (index, (compute, keys)) in jobs.iter().enumerate() {
        text += &format!(
            "[[job]]\nname = '<{index}>'\nkind = 'allreduce'\nhosts = [{index}, {}]\n\
             size = '125MB'\ncompute = '{compute}us'\n{keys}\n",
            index + jobs.len()
        );
    }
    Plan::new(&Scenario::from_text("test.toml", &text, &[])?, 1)
}

const LONG: &str = "iterations = 1000";

#[test]
fn two_equal_jobs_take_what_the_closed_form_says() {
    // The last pair cannot take turns, so the daemons leave it to share.
    for (compute, fair, in_turns) in [(10, 30, 20), (30, 50, 40), (5, 25, 25)] {
        let plan = plan_of(&[(compute * 1000, LONG); 2]).unwrap();
        assert_eq!(plan.groups[0].compatible, compute >= 10);
        for job in &plan.jobs {
            assert_near(job.communication_us, 1e4, 0.005);
            assert_near(job.fair_us, f64::from(fair) * 1e3, 0.005);
            assert_near(job.predicted_us, f64::from(in_turns) * 1e3, 0.005);
        }
    }
}

#[test]
fn fair_sharing_keeps_a_head_start() {
    let late = "iterations = 1000\nstart = '4ms'";
    let plan = plan_of(&[(10_000, LONG), (10_000, late)]).unwrap();
    assert_near(plan.jobs[0].fair_us, 26e3, 0.005);
}

#[test]
fn the_pairs_that_clash_are_named() {
    let plan = plan_of(&[(11_000, LONG), (11_000, LONG), (5_000, LONG)]).unwrap();
    assert_eq!(plan.groups[0].incompatible_pairs, [["<0>", "<2>"], ["<1>", "<2>"]]);
    assert_eq!(plan.groups[0].links[0].link, "switch 0 to switch 1");
}

#[test]
fn a_job_with_no_period_slows_others_but_takes_no_turns() {
    let bypassing = "iterations = 1000\npaced = false";
    let plan = plan_of(&[(10_000, LONG), (10_000, bypassing)]).unwrap();
    assert!(plan.groups.is_empty());
    assert_near(plan.jobs[0].predicted_us, 30e3, 0.005);
    assert_eq!(plan.warnings, ["<1> takes no turns: it bypasses rocecc"]);
}

#[test]
fn what_is_beyond_the_limits_is_refused() {
    let refusal = |jobs: &[(u64, &str)]| plan_of(jobs).unwrap_err().to_string();
    assert!(refusal(&[(100, LONG); MAX_GROUP + 1]).contains("allowed: up to 128"));
    assert!(refusal(&[(100, LONG), (3_000_000_000, LONG)]).contains("too far apart"));
}

#[test]
fn names_stay_text_in_the_picture() {
    let page = plan_of(&[(10_000, LONG); 2]).unwrap().html("<0>");
    assert!(page.contains("&lt;1&gt;: offset 10") && !page.contains("<0>"));
}
