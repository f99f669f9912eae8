//! Small pieces of linear algebra, in f64. Data matrices have a row an observation; bases have a
//! column a direction.

use faer::{Mat, MatRef, Row, Side};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal};

use crate::domain::{Code, Digest, Result};

/// An eigenvalue below this share of the largest is rounding noise.
const RANK_TOLERANCE: f64 = 1e-9;

pub fn mean_row(rows: MatRef<'_, f64>) -> Row<f64> {
    Row::from_fn(rows.ncols(), |column| rows.col(column).sum() / rows.nrows() as f64)
}

pub fn centred(rows: MatRef<'_, f64>) -> Mat<f64> {
    let mean = mean_row(rows);
    Mat::from_fn(rows.nrows(), rows.ncols(), |row, column| rows[(row, column)] - mean[column])
}

pub fn select_rows(rows: MatRef<'_, f64>, chosen: &[usize]) -> Mat<f64> {
    Mat::from_fn(chosen.len(), rows.ncols(), |row, column| rows[(chosen[row], column)])
}

/// The eigenpairs of a symmetric matrix, largest first.
pub struct Eigen {
    pub values: Vec<f64>,
    pub vectors: Mat<f64>,
}

impl Eigen {
    /// Reads the lower triangle only.
    pub fn of(symmetric: MatRef<'_, f64>) -> Result<Self> {
        let failed = |_| Code::NumericalFailure.because("an eigendecomposition did not converge");
        let solved = symmetric.self_adjoint_eigen(Side::Lower).map_err(failed)?;
        let values = solved.S().column_vector().iter().rev().copied().collect();
        Ok(Self { values, vectors: solved.U().reverse_cols().to_owned() })
    }

    pub fn rank(&self) -> usize {
        self.values.iter().take_while(|&&value| value > 0.0 && value > RANK_TOLERANCE * self.values[0]).count()
    }

    /// `V f(Λ) Vᵀ`, over the first `count` eigenpairs.
    pub fn apply(&self, count: usize, f: impl Fn(f64) -> f64) -> Mat<f64> {
        let (vectors, scales) =
            (self.vectors.subcols(0, count), self.values.iter().map(|&value| f(value)).collect::<Vec<_>>());
        Mat::from_fn(vectors.nrows(), count, |row, column| vectors[(row, column)] * scales[column])
            * vectors.transpose()
    }
}

/// An orthonormal basis whose first j columns span the first j columns given, for every j.
/// Each column's largest entry is positive, so that the same data always gives the same signs.
pub fn orthonormal(columns: MatRef<'_, f64>) -> Mat<f64> {
    if columns.ncols() == 0 {
        return columns.to_owned();
    }
    let mut basis = columns.qr().compute_thin_Q();
    for mut column in basis.col_iter_mut() {
        let largest = column.as_ref().iter().fold(0.0, |best: f64, &x| if x.abs() > best.abs() { x } else { best });
        column *= faer::Scale(largest.signum());
    }
    basis
}

/// The leading principal directions of the rows: `count` of them, or as many as their rank.
pub fn principal_directions(rows: MatRef<'_, f64>, count: usize) -> Result<Mat<f64>> {
    let centred = centred(rows);
    let wide = rows.nrows() <= rows.ncols();
    let eigen = Eigen::of(if wide { &centred * centred.transpose() } else { centred.transpose() * &centred }.as_ref())?;
    let leading = eigen.vectors.subcols(0, count.min(eigen.rank()));
    Ok(if wide { orthonormal((centred.transpose() * leading).as_ref()) } else { orthonormal(leading) })
}

/// The nearest matrix with orthonormal rows or columns, `U Vᵀ` of the SVD, less any null directions.
/// For `Xᵀ Y` it is the Procrustes rotation that takes X's rows to Y's.
pub fn polar(matrix: MatRef<'_, f64>) -> Result<Mat<f64>> {
    if matrix.nrows() > matrix.ncols() {
        return Ok(polar(matrix.transpose())?.transpose().to_owned());
    }
    // (M Mᵀ)^(-1/2) M costs a third of the SVD. Squaring M squares its condition, hence the low cut.
    let eigen = Eigen::of((matrix * matrix.transpose()).as_ref())?;
    let rank = eigen.values.iter().take_while(|&&value| value > 1e-14 * eigen.values[0]).count();
    Ok(eigen.apply(rank, |value| value.sqrt().recip()) * matrix)
}

/// Random numbers that depend only on the seed and on what they are for.
pub fn generator(seed: u64, purpose: &str) -> ChaCha8Rng {
    ChaCha8Rng::from_seed(Digest::of(format!("{seed} {purpose}")).bytes())
}

/// Drawn a column at a time, so that fewer columns are the first of more.
pub fn gaussian(rows: usize, columns: usize, generator: &mut ChaCha8Rng) -> Mat<f64> {
    let values: Vec<f64> = StandardNormal.sample_iter(generator).take(rows * columns).collect();
    MatRef::from_column_major_slice(&values, rows, columns).to_owned()
}

pub fn to_lists(rows: MatRef<'_, f64>) -> Vec<Vec<f64>> {
    rows.row_iter().map(|row| row.iter().copied().collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn procrustes_recovers_a_rotation_into_a_wider_space() {
        let mut random = generator(1, "test");
        let points = gaussian(200, 12, &mut random);
        let rotation = orthonormal(gaussian(20, 12, &mut random).as_ref()).transpose().to_owned();
        let found = polar((points.transpose() * (&points * &rotation)).as_ref()).unwrap();
        assert!((&found - &rotation).norm_max() < 1e-10);
    }

    #[test]
    fn principal_directions_agree_with_the_svd_for_wide_and_tall_data() {
        for (count, width) in [(6, 30), (30, 6)] {
            let rows = gaussian(count, width, &mut generator(2, "test"));
            let expected = orthonormal(centred(rows.as_ref()).thin_svd().unwrap().V().subcols(0, 3));
            assert!((principal_directions(rows.as_ref(), 3).unwrap() - expected).norm_max() < 1e-10);
        }
    }
}
