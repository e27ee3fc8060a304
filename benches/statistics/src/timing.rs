//! Times two functions in alternating turns, within one process.

use std::time::{Duration, Instant};

use crate::Ratio;

/// Calls repeat within a turn, which lets the other function's worker threads go to sleep.
const TURN_LENGTH: Duration = Duration::from_millis(6);

/// Rounds continue until the margin is reached or the time is spent.
const MIN_ROUND_COUNT: usize = 3;
const TARGET_MARGIN: f64 = 0.05;
const MAX_DURATION: Duration = Duration::from_millis(400);

/// Returns the speed of `candidate` over `baseline`, from the shortest call of each turn.
pub fn measure_speedup<E>(
    mut candidate: impl FnMut() -> Result<(), E>,
    mut baseline: impl FnMut() -> Result<(), E>,
) -> Result<Ratio, E> {
    // The first call of each faults its memory in.
    candidate()?;
    baseline()?;
    let (start, mut pairs) = (Instant::now(), Vec::new());
    loop {
        pairs.push((time_turn(&mut baseline)?, time_turn(&mut candidate)?));
        if pairs.len() >= MIN_ROUND_COUNT
            && let Some(ratio) = Ratio::from_pairs(pairs.iter().copied())
            && (ratio.get_margin() <= TARGET_MARGIN || start.elapsed() >= MAX_DURATION)
        {
            return Ok(ratio);
        }
    }
}

fn time_turn<E>(function: &mut impl FnMut() -> Result<(), E>) -> Result<f64, E> {
    let (start, mut shortest) = (Instant::now(), Duration::MAX);
    loop {
        let call_start = Instant::now();
        function()?;
        shortest = call_start.elapsed().min(shortest);
        if start.elapsed() >= TURN_LENGTH {
            return Ok(shortest.max(Duration::from_nanos(1)).as_secs_f64());
        }
    }
}
