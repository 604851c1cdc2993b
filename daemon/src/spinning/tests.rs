use std::collections::HashSet;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use nix::sys::eventfd::EventFd;

use super::*;

/// What a test shares with one made-up loop.
struct Script {
    bell: EventFd,
    is_busy: AtomicBool,
    is_slow: AtomicBool,
    was_rung: AtomicBool,
    spun_by: Mutex<Option<ThreadId>>,
}

impl Loop for &Script {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn serve_events(&mut self) {
        self.was_rung.store(self.bell.read().is_ok(), Relaxed);
    }

    fn has_reports(&self) -> bool {
        true
    }

    fn poll(&mut self, now: Duration, _: Duration) {
        *self.spun_by.lock().unwrap() = Some(thread::current().id());
        while self.is_slow.load(Relaxed) && monotonic() < now + Duration::from_micros(20) {
            std::hint::spin_loop();
        }
    }

    fn review(&mut self, _: Duration) -> Need {
        if self.is_busy.load(Relaxed) { Need::Spinning } else { Need::Nothing }
    }
}

fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    (0..60_000).any(|_| {
        thread::sleep(Duration::from_millis(1));
        condition()
    })
}

#[test]
fn loops_share_a_thread_part_when_it_is_behind_meet_again_and_go_home() {
    let scripts = [(); 4].map(|()| Script {
        bell: EventFd::new().unwrap(),
        is_busy: true.into(),
        is_slow: false.into(),
        was_rung: false.into(),
        spun_by: None.into(),
    });
    let spinners = Spinners::new(2);
    let threads_become = |count| {
        eventually(|| {
            // A rest, which other tests' use of the CPUs may bring on, ends at once.
            spinners.state().resting_until = Duration::ZERO;
            let threads = scripts.iter().map(|script| *script.spun_by.lock().unwrap());
            threads.collect::<Option<HashSet<_>>>().is_some_and(|threads| threads.len() == count)
        })
    };
    let set = |flag: fn(&Script) -> &AtomicBool, value| {
        scripts.iter().for_each(|script| flag(script).store(value, Relaxed));
    };
    let steps = thread::scope(|scope| {
        for script in &scripts {
            let spinners = &spinners;
            scope.spawn(move || {
                let host = Host::new().unwrap();
                while script.is_busy.load(Relaxed) {
                    assert!(std::ptr::eq(script, spinners.spin(&host, script).unwrap()));
                    *script.spun_by.lock().unwrap() = None;
                }
            });
        }
        let shared = threads_become(1);
        scripts.iter().for_each(|script| _ = script.bell.write(1));
        let heard = eventually(|| scripts.iter().all(|script| script.was_rung.load(Relaxed)));
        set(|script| &script.is_slow, true);
        let parted = threads_become(2);
        set(|script| &script.is_slow, false);
        let met = threads_become(1);
        set(|script| &script.is_busy, false);
        [shared, heard, parted, met]
    });
    assert_eq!(steps, [true; 4]);
}

#[test]
fn spinning_rests_only_when_it_has_had_to_share_its_cpu() {
    let (spinners, now) = (Spinners::<&Script>::new(1), monotonic());
    assert!(spinners.account(TRIAL, TRIAL.mul_f64(0.9), now) && spinners.are_available());
    assert!(spinners.account(TRIAL / 2, TRIAL / 4, now));
    assert!(!spinners.account(TRIAL / 2, TRIAL / 4, now));
    assert!(spinners.account(TRIAL, TRIAL, now + REST));
    assert!(!Spinners::<&Script>::new(0).are_available());
}
