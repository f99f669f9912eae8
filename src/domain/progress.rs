//! How a computation reports its progress and learns that it should stop.

use std::sync::Arc;

use super::Result;

type Listener = dyn Fn(&str, f64) -> Result<()> + Send + Sync;

/// One stretch of a job's progress bar. Every report can fail with `cancelled`.
#[derive(Clone)]
pub struct Progress {
    listener: Arc<Listener>,
    phase: Arc<str>,
    start: f64,
    length: f64,
}

impl Progress {
    /// The listener gets the phase and the fraction of the whole job, and fails to stop the job.
    pub fn new(listener: impl Fn(&str, f64) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { listener: Arc::new(listener), phase: "starting".into(), start: 0.0, length: 1.0 }
    }

    pub fn silent() -> Self {
        Self::new(|_, _| Ok(()))
    }

    /// The part of this stretch between two fractions of it.
    pub fn span(&self, from: f64, to: f64) -> Self {
        Self { start: self.start + from * self.length, length: (to - from) * self.length, ..self.clone() }
    }

    /// One of `count` equal parts.
    pub fn part(&self, index: usize, count: usize) -> Self {
        self.span(index as f64 / count as f64, (index + 1) as f64 / count as f64)
    }

    pub fn named(&self, phase: impl AsRef<str>) -> Self {
        Self { phase: phase.as_ref().into(), ..self.clone() }
    }

    pub fn at(&self, fraction: f64) -> Result<()> {
        (self.listener)(&self.phase, self.start + fraction.clamp(0.0, 1.0) * self.length)
    }

    pub fn step(&self, done: usize, total: usize) -> Result<()> {
        self.at(done as f64 / total.max(1) as f64)
    }

    /// Asks only whether to go on. Listeners keep the furthest fraction, so this moves nothing back.
    pub fn check(&self) -> Result<()> {
        self.at(0.0)
    }
}
