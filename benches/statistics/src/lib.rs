//! Ratios of paired measurements, with 95% confidence intervals.
//!
//! Noise multiplies a time, so the interval is Student's, on the logarithms of the ratios.

mod timing;

use std::fmt;

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::{Data, Median, Statistics};
pub use timing::measure_speedup;

/// An estimated ratio.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    /// The geometric mean of the observations.
    pub value: f64,
    /// The bounds of the 95% interval. `None` for a single observation.
    pub interval: Option<[f64; 2]>,
    /// The variance of the logarithm of `value`, and its degrees of freedom.
    #[serde(skip)]
    variance: f64,
    #[serde(skip)]
    freedom: f64,
}

impl Ratio {
    /// Estimates numerator / denominator from pairs that are independent of one another.
    pub fn from_pairs(pairs: impl IntoIterator<Item = (f64, f64)>) -> Option<Self> {
        let logs = Vec::from_iter(pairs.into_iter().map(|(top, bottom)| (top / bottom).ln()));
        let count = logs.len() as f64;
        Self::new(logs.iter().mean(), logs.iter().variance() / count, count - 1.0)
    }

    /// The geometric mean of these particular ratios, which were measured independently.
    pub fn from_geometric_mean(ratios: impl IntoIterator<Item = Self>) -> Option<Self> {
        let ratios = Vec::from_iter(ratios);
        let variance: f64 = ratios.iter().map(|ratio| ratio.variance).sum();
        // The Welch-Satterthwaite equation.
        let weight: f64 = ratios.iter().map(|ratio| ratio.variance.powi(2) / ratio.freedom).sum();
        Self::new(
            ratios.iter().map(|ratio| ratio.value.ln()).mean(),
            variance / (ratios.len() as f64).powi(2),
            if weight == 0.0 { 1.0 } else { variance.powi(2) / weight },
        )
    }

    fn new(log: f64, variance: f64, freedom: f64) -> Option<Self> {
        let interval = StudentsT::new(0.0, 1.0, freedom).ok().map(|distribution| {
            let margin = distribution.inverse_cdf(0.975) * variance.sqrt();
            [log - margin, log + margin].map(f64::exp)
        });
        log.is_finite().then(|| Self { value: log.exp(), interval, variance, freedom })
    }

    /// Whether the interval leaves open which side is larger.
    pub fn is_tie(&self) -> bool {
        self.interval.is_none_or(|[low, high]| (low..=high).contains(&1.0))
    }

    /// The distance to the upper bound, as a fraction of the value.
    pub fn get_margin(&self) -> f64 {
        self.interval.map_or(f64::INFINITY, |[_, high]| high / self.value - 1.0)
    }
}

/// As `1.52 (1.44–1.60)`, `tie (0.97–1.04)` or, for a single observation, `1.52 (one round)`.
impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.interval {
            None => write!(f, "{:.2} (one round)", self.value),
            Some([low, high]) if self.is_tie() => write!(f, "tie ({low:.2}–{high:.2})"),
            Some([low, high]) => write!(f, "{:.2} ({low:.2}–{high:.2})", self.value),
        }
    }
}

/// Returns `None` if there are no values, or if one is missing.
pub fn compute_median(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    let values: Vec<f64> = values.into_iter().collect::<Option<_>>()?;
    (!values.is_empty()).then(|| Data::new(values).median())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn estimate_ratio(ratios: &[f64]) -> Ratio {
        Ratio::from_pairs(ratios.iter().map(|&ratio| (ratio, 1.0))).unwrap()
    }

    #[test]
    fn the_interval_matches_the_t_table() {
        // The logarithms are 1, 2 and 3: a standard error of 1 / sqrt(3), and t(2) = 4.3027.
        let bounds = estimate_ratio(&[1.0, 2.0, 3.0].map(f64::exp)).interval.unwrap().map(f64::ln);
        assert!((bounds[0] + 0.4841).abs() < 1e-3 && (bounds[1] - 4.4841).abs() < 1e-3);
    }

    #[test]
    fn noise_that_a_pair_shares_cancels() {
        let ratio = Ratio::from_pairs([(1.03, 1.0), (2.08, 2.0), (5.2, 5.0), (3.09, 3.0)]).unwrap();
        assert_eq!(ratio.to_string(), "1.03 (1.03–1.04)");
    }

    #[test]
    fn a_difference_inside_its_interval_is_a_tie() {
        assert_eq!(estimate_ratio(&[1.0, 1.1, 1.05, 0.98]).to_string(), "tie (0.95–1.12)");
        assert_eq!(estimate_ratio(&[2.0]).to_string(), "2.00 (one round)");
        assert!(Ratio::from_pairs([]).is_none() && Ratio::from_geometric_mean([]).is_none());
    }

    #[test]
    fn the_interval_of_a_mean_covers_the_true_value_19_times_in_20() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut is_covered = || {
            let rows =
                [(2.0, 0.4, 4), (8.0, 0.1, 9), (4.0, 0.3, 6)].map(|(value, noise, count)| {
                    let mut draw = |_| value * f64::exp(noise * (rng.f64() + rng.f64() - 1.0));
                    estimate_ratio(&Vec::from_iter((0..count).map(&mut draw)))
                });
            let [low, high] = Ratio::from_geometric_mean(rows).unwrap().interval.unwrap();
            (low..high).contains(&4.0)
        };
        let covered_count = (0..1000).filter(|_| is_covered()).count();
        assert!((925..=975).contains(&covered_count), "{covered_count}");
    }
}
