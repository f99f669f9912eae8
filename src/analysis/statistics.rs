//! Means and intervals.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// `None` for no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0usize), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

/// `None` where the quotient is not a number that could be shown.
pub fn ratio(numerator: f64, denominator: f64) -> Option<f64> {
    Some(numerator / denominator).filter(|quotient| quotient.is_finite())
}

/// The mean and the sample standard deviation. `None` for fewer than two values.
pub fn mean_and_deviation(values: &[f64]) -> Option<(f64, f64)> {
    let mean = mean(values.iter().copied())?;
    let variance = ratio(values.iter().map(|value| (value - mean).powi(2)).sum(), values.len() as f64 - 1.0)?;
    Some((mean, variance.sqrt()))
}

/// Student's 95% interval for the mean.
pub fn mean_interval(values: &[f64]) -> Option<[f64; 2]> {
    let (mean, deviation) = mean_and_deviation(values)?;
    let count = values.len() as f64;
    let reach = StudentsT::new(0.0, 1.0, count - 1.0).ok()?.inverse_cdf(0.975) * deviation / count.sqrt();
    Some([mean - reach, mean + reach])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_uses_students_t() {
        // Mean 3 and standard error sqrt(1/2); t at 0.975 with 4 degrees of freedom is 2.776445.
        let [low, high] = mean_interval(&[1.0, 2.0, 3.0, 4.0, 5.0]).unwrap();
        assert!((low - 1.036_757).abs() < 1e-5 && (high - 4.963_243).abs() < 1e-5);
        assert_eq!(mean_interval(&[1.0]), None);
    }
}
