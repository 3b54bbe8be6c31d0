//! The counters as a full-screen view, which outlasts a restart of the daemon.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use causeway_control::api::Stats;
use causeway_control::printable;
use causeway_tools::client::Client;
use nix::sys::signal::{SigSet, Signal};
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, LineGauge, Padding, RenderDirection, Row, Sparkline, Table};

use super::Args;
use super::rates::Rates;
use crate::units::{age, exact, list, percent, percentiles, share, short};

/// Enough points for the widest terminal's sparklines.
const HISTORY: usize = 512;
/// The width of a column of numbers.
const NUMBER: u16 = 7;
/// The width of a box's two borders and their padding.
const BORDERS: usize = 4;

enum Input {
    Redraw,
    Quit,
}

struct View {
    node: String,
    earlier: Stats,
    now: Stats,
    /// Packets, bits, new flows and drops per second, the newest first.
    history: VecDeque<[f64; 4]>,
    /// Why the figures are stale.
    error: Option<String>,
}

pub fn run(args: &Args, client: &Client, first: Stats, has_colour: bool) -> anyhow::Result<()> {
    let node = client.status()?.node_name;
    let mut view = View { node, earlier: first.clone(), now: first, history: VecDeque::new(), error: None };
    let inputs = listen()?;
    let mut terminal = ratatui::try_init()?;
    let mut due = Instant::now() + args.interval;
    let result = loop {
        let drawn = terminal.draw(|frame| {
            view.draw(frame);
            if !has_colour {
                frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
            }
        });
        if let Err(error) = drawn {
            break Err(error.into());
        }
        match inputs.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Input::Redraw) => {}
            Ok(Input::Quit) | Err(mpsc::RecvTimeoutError::Disconnected) => break Ok(()),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                view.error = args.sample(client).map(|stats| view.update(stats)).err().map(|error| error.to_string());
                due = Instant::now() + args.interval;
            }
        }
    };
    ratatui::restore();
    result
}

/// Keys, resizes, and the signals that would otherwise leave the terminal in raw mode.
fn listen() -> io::Result<mpsc::Receiver<Input>> {
    let (inputs, receiver) = mpsc::channel();
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let on_signal = inputs.clone();
    thread::spawn(move || signals.wait().map(|_| on_signal.send(Input::Quit)));
    thread::spawn(move || {
        let quits = |event: Event| {
            event.as_key_press_event().is_some_and(|key| {
                matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                    || (key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL))
            })
        };
        while event::read().is_ok_and(|event| !quits(event)) && inputs.send(Input::Redraw).is_ok() {}
        inputs.send(Input::Quit)
    });
    Ok(receiver)
}

impl View {
    fn update(&mut self, stats: Stats) {
        self.earlier = std::mem::replace(&mut self.now, stats);
        let rates = Rates::between(&self.earlier, &self.now);
        self.history.truncate(HISTORY - 1);
        self.history.push_front([
            rates.total(|stats| stats.total.packets).per_second,
            rates.total(|stats| stats.total.bytes).bits_per_second(),
            rates.total(|stats| stats.flows_created).per_second,
            rates.drops().iter().fold(0.0, |sum, (_, rate)| sum + rate.per_second),
        ]);
    }

    fn draw(&self, frame: &mut Frame) {
        let rates = &Rates::between(&self.earlier, &self.now);
        let height = frame.area().height;
        let rows = self.now.workers.len().max(self.now.interfaces.len()).min(usize::from(height / 5)) as u16;
        let [title, charts, gauges, latency, middle, bottom] = Layout::vertical([
            Length(1),
            Length((height / 5).max(3) + 1),
            Length(2),
            Length(1),
            Fill(1),
            Length(rows + 2),
        ])
        .areas(frame.area());

        self.title(frame, title);
        self.charts(frame, charts);
        let stats = &self.now;
        let [flows, frames] = Layout::vertical([Length(1); 2]).horizontal_margin(1).areas(gauges);
        gauge(frame, flows, "Flows", stats.flows, stats.max_flows);
        gauge(frame, frames, "Frames", stats.total_frames.saturating_sub(stats.free_frames), stats.total_frames);
        frame.render_widget(Line::from_iter([" Latency ".bold(), percentiles(&stats.latency).into()]), latency);

        let split = Layout::horizontal([Fill(43), Fill(37)]);
        let [left, right] = split.areas(middle);
        let services = rates.traffic(left.height.into()).into_iter().map(|row| {
            [row.name, short(row.packets.per_second), short(row.bytes.bits_per_second()), short(row.flows.per_second)]
        });
        table(frame, left, ["Top Services", "pkt/s", "bit/s", "new/s"], services);
        let drops =
            rates.drops().into_iter().map(|(name, rate)| [name, short(rate.per_second), short(rate.total as f64)]);
        table(frame, right, ["Drops", "pkt/s", "total"], drops);

        let [left, right] = split.areas(bottom);
        let interfaces = stats.interfaces.iter().map(|interface| {
            [
                interface.name.clone(),
                short(rates.interface(interface, |it| it.rx_packets).per_second),
                short(rates.interface(interface, |it| it.tx_packets).per_second),
                short(rates.interface(interface, |it| it.dropped + it.kernel_drops.total()).per_second),
            ]
        });
        table(frame, left, ["Interfaces", "in/s", "out/s", "drop/s"], interfaces);
        let workers = stats.workers.iter().map(|worker| {
            let (packets, load) = rates.worker(worker);
            [format!("{} on core {}", worker.id, list(worker.core)), short(packets.per_second), percent(load)]
        });
        table(frame, right, ["Workers", "pkt/s", "load"], workers);
    }

    fn title(&self, frame: &mut Frame, area: Rect) {
        if let Some(error) = &self.error {
            return frame.render_widget(Span::from(format!(" {}", printable(error))).red().bold(), area);
        }
        let about = format!(" on {}, up {}", printable(&self.node), age(self.now.uptime_seconds as u64));
        frame.render_widget(Line::from("q quits ").dim().right_aligned(), area);
        frame.render_widget(Line::from_iter([" Causeway".bold(), about.into()]), area);
    }

    fn charts(&self, frame: &mut Frame, area: Rect) {
        let charts = [("pkt/s", Color::Green), ("bit/s", Color::Cyan), ("new/s", Color::Blue), ("drop/s", Color::Red)];
        let areas = Layout::horizontal([Fill(1); 4]).areas::<4>(area);
        for (index, ((unit, colour), area)) in charts.into_iter().zip(areas).enumerate() {
            let latest = list(self.history.front().map(|rates| short(rates[index])));
            let points =
                self.history.iter().take(area.width.saturating_sub(2).into()).map(|rates| rates[index].ceil() as u64);
            let block = Block::bordered().title(format!(" {latest} {unit} ").bold());
            let inner = block.inner(area);
            frame.render_widget(block, area);
            frame.render_widget(
                Sparkline::default().data(points).direction(RenderDirection::RightToLeft).fg(colour),
                inner,
            );
        }
    }
}

fn gauge(frame: &mut Frame, area: Rect, name: &str, used: u64, all: u64) {
    let fill = share(used, all);
    let figures = format!("{} of {} ({})", exact(used), exact(all), percent(fill));
    let gauge = LineGauge::default()
        .label(Line::from_iter([format!("{name:<8}").bold(), format!("{figures:<34}").into()]))
        .ratio(fill)
        .filled_symbol(symbols::block::FULL)
        .filled_style(Style::new().fg(if fill < 0.9 { Color::Green } else { Color::Red }))
        .unfilled_symbol(symbols::shade::LIGHT)
        .unfilled_style(Style::new().dim());
    frame.render_widget(gauge, area);
}

/// A box with names in its first column, numbers in the others, and the headings in its top border.
fn table<const N: usize>(frame: &mut Frame, area: Rect, headings: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let room = usize::from(area.width).saturating_sub(BORDERS + (N - 1) * usize::from(NUMBER));
    let row = |mut cells: [String; N]| {
        if cells[0].chars().count() > room {
            cells[0] = cells[0].chars().take(room.saturating_sub(1)).chain(['…']).collect();
        }
        let lines = cells.iter().map(|cell| Line::from(printable(cell)));
        Row::new(lines.enumerate().map(|(column, line)| if column == 0 { line } else { line.right_aligned() }))
    };
    let widths = std::array::from_fn::<_, N, _>(|column| if column == 0 { Fill(1) } else { Length(NUMBER - 1) });
    let units: String = headings[1..].iter().map(|heading| format!("{heading:>0$}", NUMBER.into())).collect();
    let block = Block::bordered()
        .padding(Padding::horizontal(1))
        .title(format!(" {} ", headings[0]).bold())
        .title(Line::from(units + " ").right_aligned());
    frame.render_widget(Table::new(rows.take(area.height.into()).map(row), widths).block(block), area);
}
