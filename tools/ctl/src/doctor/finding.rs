//! What a check found, and how findings are printed.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Worth knowing, or not knowable from here.
    Note,
    /// Jobs run, but worse than they could.
    Warn,
    /// Jobs fail or hang.
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    /// A port, a path or the host.
    subject: String,
    check: &'static str,
    status: Status,
    pub seen: String,
    /// Every warning and failure has one.
    pub fix: Option<String>,
}

impl Finding {
    fn new(check: &'static str, status: Status, seen: impl Display, fix: Option<String>) -> Self {
        Self { subject: String::new(), check, status, seen: seen.to_string(), fix }
    }

    pub fn ok(check: &'static str, seen: impl Display) -> Self {
        Self::new(check, Status::Ok, seen, None)
    }

    pub fn note(check: &'static str, seen: impl Display) -> Self {
        Self::new(check, Status::Note, seen, None)
    }

    pub fn warn(check: &'static str, seen: impl Display, fix: impl Display) -> Self {
        Self::new(check, Status::Warn, seen, Some(fix.to_string()))
    }

    pub fn fail(check: &'static str, seen: impl Display, fix: impl Display) -> Self {
        Self::new(check, Status::Fail, seen, Some(fix.to_string()))
    }
}

#[derive(Default)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn add(&mut self, subject: impl Display, found: impl IntoIterator<Item = Finding>) {
        self.0.extend(
            found.into_iter().map(|finding| Finding { subject: subject.to_string(), ..finding }),
        );
    }

    /// The keys of `more` go into the JSON too.
    pub fn print(
        &self,
        more: serde_json::Value,
        json: bool,
        strict: bool,
    ) -> anyhow::Result<ExitCode> {
        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let worst = self.0.iter().map(|finding| finding.status).max();
        let mut out = io::stdout().lock();
        let printed = if json {
            let mut report = serde_json::json!({
                "version": 1, "host": host, "status": worst, "findings": self.0,
            });
            more.as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| report[key] = value.clone());
            writeln!(out, "{report:#}")
        } else {
            self.write_text(&mut out, &host)
        };
        // Under `| grep -q` the verdict still counts, so it goes before a closed pipe.
        if worst >= Some(if strict { Status::Warn } else { Status::Fail }) {
            return Ok(ExitCode::FAILURE);
        }
        Ok(printed.map(|()| ExitCode::SUCCESS)?)
    }

    fn write_text(&self, out: &mut impl Write, host: &str) -> io::Result<()> {
        for findings in self.0.chunk_by(|a, b| a.subject == b.subject) {
            writeln!(out, "{}", findings[0].subject)?;
            for finding in findings {
                let status = match finding.status {
                    Status::Ok => "ok",
                    Status::Note => "note",
                    Status::Warn => "WARN",
                    Status::Fail => "FAIL",
                };
                writeln!(out, "  {status:4}  {:9}  {}", finding.check, finding.seen)?;
                if let Some(fix) = &finding.fix {
                    writeln!(out, "{:14}fix: {fix}", "")?;
                }
            }
        }
        let count = |status| self.0.iter().filter(|it| it.status == status).count();
        let (passed, warned, failed) =
            (count(Status::Ok), count(Status::Warn), count(Status::Fail));
        writeln!(out, "\n{host}: {passed} ok, {warned} warned, {failed} failed")
    }
}
