//! A weight's checksum, which also shows whether all its values are finite.

use candle_core::DType;

use super::Weight;
use crate::domain::{Result, simd::vectorized};

impl Weight {
    /// A sum over the values that is the same in any packaging, or `None` if one is NaN or infinite.
    ///
    /// Each value is rounded to bf16, taken as zero if f16 could not hold it exactly, and multiplied
    /// by a number for its row and one for its column. So a cast from or to bf16, a transposition or padding with zeros
    /// leaves the sum as it was. It guards against chance, not against a forger.
    pub(in crate::checkpoint) fn checksum(&self) -> Result<Option<u32>> {
        #[inline(always)]
        fn add(row: impl Iterator<Item = u32>, factors: &[u32], finite: &mut bool) -> u32 {
            let (mut sum, mut largest) = (0u32, 0);
            for (bits, factor) in row.zip(factors) {
                largest = largest.max(bits & 0x7fff);
                sum = sum.wrapping_add(if bits & 0x7fff < 0x3900 { 0 } else { bits.wrapping_mul(*factor) });
            }
            *finite &= largest < 0x7f80;
            sum
        }
        let factor = |index: usize, of_a_row: bool| {
            let mixed = (2 * index as u64 + 1 + u64::from(of_a_row)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32 | 1
        };
        let factors: Vec<u32> = (0..self.source_columns.len()).map(|column| factor(column, self.transposed)).collect();
        let (mut sums, mut finite) = (Vec::new(), true);
        match self.plain().filter(|_| self.dtype == DType::BF16) {
            Some(stored) => stored.scan(self.source_rows.clone(), |piece| {
                vectorized(
                    #[inline(always)]
                    || {
                        for row in piece.as_chunks().0.chunks(factors.len()) {
                            sums.push(add(
                                row.iter().map(|&bits| u16::from_le_bytes(bits).into()),
                                &factors,
                                &mut finite,
                            ));
                        }
                    },
                )
            })?,
            None => self.blocks().try_for_each(|(_, block)| {
                // Rounds to the nearest, and to even, without letting NaN wrap round.
                let rounded = |bits: u32| {
                    if bits << 1 >= 0xfeff_0000 { bits >> 16 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
                };
                block.map(|block| {
                    vectorized(
                        #[inline(always)]
                        || {
                            for row in block.iter() {
                                sums.push(add(row.iter().map(|value| rounded(value.to_bits())), &factors, &mut finite));
                            }
                        },
                    )
                })
            })?,
        }
        let weighted = sums.into_iter().enumerate().map(|(row, sum)| sum.wrapping_mul(factor(row, !self.transposed)));
        Ok(finite.then(|| weighted.fold(0, u32::wrapping_add)))
    }
}
