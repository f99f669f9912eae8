//! Runs a request of any kind: reads its models, looks for the same work done before, and else computes.

use serde_json::Value;

use super::{KindVisitor, Request, parse_request, with_request_type};
use crate::{
    domain::{Code, Error, JobKind, Lane, Progress, Result, fail},
    library::Session,
    store::Ending,
};

/// Checks a request as it was typed, for a job with no database, and gives it as it would be stored.
pub fn admit_standalone(kind: JobKind, body: &[u8], session: &Session) -> Result<String> {
    struct Admit<'a>(&'a [u8], &'a Session);
    impl KindVisitor<Result<String>> for Admit<'_> {
        fn visit<R: Request>(self) -> Result<String> {
            let mut request = parse_request::<R>(self.0)?;
            request.admit(self.1)?;
            Ok(serde_json::to_string(&request)?)
        }
    }
    with_request_type(kind, Admit(body, session))
}

/// Runs an admitted request. It blocks. With `fresh`, no earlier result is shared.
pub fn execute(kind: JobKind, request: &str, fresh: bool, session: &Session, progress: &Progress) -> Result<Ending> {
    struct Run<'a>(&'a str, bool, &'a Session, &'a Progress);
    impl KindVisitor<Result<Ending>> for Run<'_> {
        fn visit<R: Request>(self) -> Result<Ending> {
            let Self(request, fresh, session, progress) = self;
            let parsed = || serde_json::from_str::<R>(request);
            threads(R::KIND, session.has_store().then_some(parsed()?.lane()))?
                .install(|| with_back_off(|| run(parsed()?, fresh, session, progress), || session.back_off()))
        }
    }
    with_request_type(kind, Run(request, fresh, session, progress))
}

/// Each job has threads of its own, so that the system shares the cores fairly between a short job and a
/// long one. In a server they yield to requests, and research yields to audits.
fn threads(kind: JobKind, lane: Option<Lane>) -> Result<rayon::ThreadPool> {
    let niceness = lane.map_or(0, |lane| if lane == Lane::Research { 19 } else { 14 });
    let builder = rayon::ThreadPoolBuilder::new().thread_name(move |index| format!("{kind}-{index}"));
    // Only on Linux is niceness a thread's own.
    let yielding = move |_| {
        if cfg!(target_os = "linux") {
            rustix::process::nice(niceness).ok();
        }
    };
    builder.start_handler(yielding).build().map_err(Error::internal)
}

/// Tries again after running out of memory, for as long as `back_off` has something left to give up.
fn with_back_off<T>(mut work: impl FnMut() -> Result<T>, mut back_off: impl FnMut() -> bool) -> Result<T> {
    loop {
        match work() {
            Err(error) if error.code == Code::OutOfMemory && back_off() => {
                tracing::warn!("out of GPU memory; backing off")
            }
            outcome => return outcome,
        }
    }
}

fn run<R: Request>(request: R, fresh: bool, session: &Session, progress: &Progress) -> Result<Ending> {
    let reading = request.reading_share();
    let all_read = session.gather(&request.models(), &request.references(), &progress.span(0.0, reading))?;
    let Value::Object(mut asked) = serde_json::to_value(&request)? else {
        fail!(Internal, "a request is not an object")
    };
    asked.remove("label");
    let memo = (all_read && request.is_repeatable()).then(|| session.memo(&(R::KIND, asked))).transpose()?;
    if let Some(memo) = memo.filter(|_| !fresh)
        && let Some(earlier) = session.remembered(async |project| project.recall(memo).await)?
    {
        return Ok(Ending::Repeated(earlier));
    }
    let (output, artifacts) = request.run(session, &progress.span(reading, 1.0))?;
    Ok(Ending::Succeeded {
        result: serde_json::to_string(&output)?,
        artifacts,
        memo: memo.filter(|_| R::is_whole(&output)),
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_job_that_runs_out_of_memory_is_tried_again_until_nothing_is_left_to_give_up() {
        let full = || Error::from(candle_core::Error::msg("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")"));
        for (needed, outcome) in [(0, Ok(0)), (2, Ok(2)), (9, Err(Code::OutOfMemory))] {
            let steps = Cell::new(0);
            let work = || if steps.get() < needed { Err(full()) } else { Ok(steps.get()) };
            assert_eq!(with_back_off(work, || steps.replace(steps.get() + 1) < 3).map_err(|error| error.code), outcome);
        }
    }
}
