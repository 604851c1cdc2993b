//! The full-screen view. Keys, signals and samples each have a thread, so that a daemon that hangs
//! cannot freeze the keyboard.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use clap::ValueEnum;
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use nix::sys::signal::{SigSet, Signal};

use super::frame::{Frame, Order, Selection};
use crate::sample::{Sample, Sampler};

/// How far a key moves the view sideways.
const COLUMNS_A_STEP: usize = 16;

enum Input {
    Sample(Sample),
    Terminal(Event),
    Stop,
}

struct View {
    sample: Sample,
    selection: Selection,
    paused: bool,
    /// The first flow and the first column that are shown.
    top: usize,
    left: usize,
}

pub fn run(sampler: Sampler, interval: Duration, selection: Selection) -> anyhow::Result<()> {
    let (sender, inputs) = mpsc::sync_channel(0);
    let _terminal = Takeover::begin()?;
    start_threads(sampler, interval, sender)?;
    let mut view = View { sample: Sample::default(), selection, paused: false, top: 0, left: 0 };
    for input in inputs {
        match input {
            Input::Stop => break,
            Input::Terminal(Event::Key(key)) if is_quit(key) => break,
            Input::Terminal(Event::Key(key)) => view.press(key.code),
            Input::Sample(sample) if !view.paused => view.sample = sample,
            Input::Sample(_) | Input::Terminal(_) => {}
        }
        view.draw()?;
    }
    Ok(())
}

fn start_threads(
    mut sampler: Sampler,
    interval: Duration,
    inputs: SyncSender<Input>,
) -> io::Result<()> {
    let stops = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    stops.thread_block()?;
    let (signals, keys) = (inputs.clone(), inputs.clone());
    thread::spawn(move || stops.wait().map(|_| signals.send(Input::Stop).is_ok()));
    thread::spawn(
        move || {
            while keys.send(event::read().map_or(Input::Stop, Input::Terminal)).is_ok() {}
        },
    );
    thread::spawn(move || {
        while inputs.send(Input::Sample(sampler.take())).is_ok() {
            thread::sleep(interval);
        }
    });
    Ok(())
}

fn is_quit(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q' | 'Q') | KeyCode::Esc)
        || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL)
}

impl View {
    fn press(&mut self, key: KeyCode) {
        let page = terminal::size().map_or(1, |(_, rows)| usize::from(rows / 2));
        match key {
            KeyCode::Char('s') => {
                let orders = Order::value_variants();
                self.selection.order = orders[(self.selection.order as usize + 1) % orders.len()];
            }
            KeyCode::Char('p' | ' ') => self.paused = !self.paused,
            KeyCode::Up | KeyCode::Char('k') => self.top = self.top.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.top += 1,
            KeyCode::PageUp => self.top = self.top.saturating_sub(page),
            KeyCode::PageDown => self.top += page,
            KeyCode::Left => self.left = self.left.saturating_sub(COLUMNS_A_STEP),
            KeyCode::Right => self.left += COLUMNS_A_STEP,
            KeyCode::Home => (self.top, self.left) = (0, 0),
            _ => {}
        }
    }

    fn draw(&mut self) -> anyhow::Result<()> {
        let (width, height) = terminal::size()?;
        let (width, height) = (usize::from(width), usize::from(height));
        let frame = Frame::new(&self.sample, &self.selection)?;
        let lines = self.lay_out(&frame, height.saturating_sub(1));
        let widest = lines.iter().map(|(line, _)| line.chars().count()).max();
        self.left = self.left.min(widest.unwrap_or(0).saturating_sub(width));
        let mut out = Vec::new();
        for row in 0..height {
            let status = self.status_line(&frame);
            let (line, left, stands_out) = match lines.get(row) {
                _ if row + 1 == height => (status.as_str(), 0, true),
                Some(&(line, is_header)) => (line, self.left, is_header),
                None => ("", 0, false),
            };
            let shown: String = line.chars().skip(left).take(width).collect();
            queue!(out, cursor::MoveTo(0, row as u16), Clear(ClearType::CurrentLine))?;
            match stands_out {
                true => queue!(out, Print(format!("{shown:width$}").reverse()))?,
                false => queue!(out, Print(shown))?,
            }
        }
        io::stdout().write_all(&out)?;
        Ok(io::stdout().flush()?)
    }

    /// The lines that fit, each with whether it is a header. Flows get the room that is left.
    fn lay_out<'a>(&mut self, frame: &'a Frame, height: usize) -> Vec<(&'a str, bool)> {
        let most = (height / 4).max(2);
        let mut lines = Vec::new();
        for (part, has_header) in
            [(&frame.devices, true), (&frame.remarks, false), (&frame.jobs, true)]
        {
            let rows = part.iter().take(most).enumerate();
            lines.extend(rows.map(|(row, line)| (line.as_str(), has_header && row == 0)));
            lines.extend(part.first().map(|_| ("", false)));
        }
        if let Some((header, flows)) = frame.flows.split_first() {
            lines.push((header, true));
            let room = height.saturating_sub(lines.len());
            self.top = self.top.min(flows.len().saturating_sub(room));
            let shown = flows.iter().skip(self.top).take(room);
            lines.extend(shown.map(|line| (line.as_str(), false)));
        }
        lines
    }

    fn status_line(&self, frame: &Frame) -> String {
        let order = format!("{:?}", self.selection.order).to_lowercase();
        let pause = if self.paused { "resume" } else { "pause" };
        format!(
            "{} flows by {order}   s sort   p {pause}   arrows scroll   q quit",
            frame.flows.len().saturating_sub(1)
        )
    }
}

/// Holds the terminal, and gives it back as it was, after a panic too.
struct Takeover;

impl Takeover {
    fn begin() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let takeover = Self;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(takeover)
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}
