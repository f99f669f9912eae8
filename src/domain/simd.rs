//! Loops over `f32` slices, written so that they vectorise.
//!
//! The helpers are inlined into [`vectorized`], which picks the instruction set at run time. So
//! the default build is fast on a new processor and still runs on an old one.

const LANES: usize = 16;

/// Runs `work`, which must be an `#[inline(always)]` closure, with the widest vectors available.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    struct Inlined<F>(F);
    impl<R, F: FnOnce() -> R> pulp::WithSimd for Inlined<F> {
        type Output = R;

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> R {
            self.0()
        }
    }
    pulp::Arch::new().dispatch(Inlined(work))
}

/// Folds `term(aᵢ, bᵢ)` in independent lanes, which a compiler may not do to floats by itself.
#[inline(always)]
fn fold<T: Copy>(a: &[f32], b: &[f32], zero: T, term: impl Fn(f32, f32) -> T, join: impl Fn(T, T) -> T) -> T {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [zero; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    let mut total = zero;
    for lane in 0..LANES / 4 {
        total = join(total, join(join(lanes[lane], lanes[lane + 8]), join(lanes[lane + 4], lanes[lane + 12])));
    }
    for (&a, &b) in a_tail.iter().zip(b_tail) {
        total = join(total, term(a, b));
    }
    total
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold(a, b, 0.0, |a, b| a * b, |x, y| x + y)
}

/// `Σ term(aᵢ, bᵢ)`, added up in f64.
#[inline(always)]
pub fn sum(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f64) -> f64 {
    fold(a, b, 0.0, term, |x, y| x + y)
}

/// `max term(aᵢ, bᵢ)`.
#[inline(always)]
pub fn max(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    fold(a, b, f32::NEG_INFINITY, term, |x, y| if y > x { y } else { x })
}

/// `to += scale · from`.
#[inline(always)]
pub fn add_scaled(to: &mut [f32], scale: f32, from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to += scale * from;
    }
}

/// `eˣ` to about one part in 10⁷, without branches. Arguments are clamped to ±87; NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5·2²³ rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough that multiplying it is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let x = x.clamp(-87.0, 87.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let whole = shifted - ROUND;
    let r = x - whole * LN_2.0 - whole * LN_2.1;
    let series =
        1.0 / 2.0 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)))));
    (1.0 + (r + r * r * series)) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// Turns each x into `cap · tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap(values: &mut [f32], cap: f32) {
    for value in values {
        let x = *value / cap;
        // Near zero the quotient loses digits, and the series has none to lose.
        let series =
            x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0 + x * x * (-17.0 / 315.0 + x * x * (62.0 / 2835.0)))));
        *value = cap * if x.abs() < 0.25 { series } else { 1.0 - 2.0 / (exp(2.0 * x) + 1.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_agrees_with_the_standard_library() {
        for step in -86_000..86_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn the_soft_cap_agrees_with_tanh() {
        let values: Vec<f32> = (-4000..4000).map(|step| (step as f32 / 400.0).powi(3)).collect();
        let mut capped = values.clone();
        soft_cap(&mut capped, 30.0);
        for (&x, capped) in values.iter().zip(capped) {
            let expected = 30.0 * (f64::from(x) / 30.0).tanh();
            assert!((f64::from(capped) - expected).abs() <= 1e-6 * expected.abs(), "{x}");
        }
    }

    #[test]
    fn folds_cover_the_tail_that_fills_no_vector() {
        let values: Vec<f32> = (1..=37).map(|x| x as f32).collect();
        assert_eq!(dot(&values, &values), 17_575.0);
        assert_eq!(max(&values, &values, |a, _| a), 37.0);
    }
}
