//! The search for the scales and offsets that quantise a block of values with the least error.
//!
//! Each group of a block is rounded to `scale · code + offset`. For given codes, the weighted squared error is a
//! quadratic in the scale and the offset, whose coefficients are three sums. So one pass over the values gives both
//! the best grid for those codes and its error, and the search is a few such passes from different starts.

use std::array::from_fn;

use half::f16;

/// The values in a super-block of the K-quants.
pub const BLOCK: usize = 256;

/// IQ4's codes, which are closest near zero.
const IQ4: [f32; 16] = [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// Up to [`BLOCK`] values, with the importance of each if that is known.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub values: &'a [f32],
    pub importance: Option<&'a [f32]>,
}

/// The codes that an encoding has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    /// Every integer from the first to the second. Only codes from 0 up come with an offset.
    Range(i8, i8),
    Iq4,
}

/// The quantisation levels of one group, `scale · code + offset`. The offset is never positive, since the K-quants
/// store only its magnitude.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub scale: f32,
    pub offset: f32,
}

/// Weighted sums over a group, of its codes `q` and values `x`.
#[derive(Clone, Copy)]
struct Sums {
    one: f32,
    x: f32,
    q: f32,
    qq: f32,
    qx: f32,
}

impl Sums {
    /// The weighted squared error, less the part that no grid changes.
    fn error(self, Grid { scale, offset }: Grid) -> f32 {
        scale * (scale * self.qq + 2.0 * (offset * self.q - self.qx)) + offset * (offset * self.one - 2.0 * self.x)
    }

    /// The least-squares grid for the codes that `start` gave.
    fn solve(self, start: Grid, has_offset: bool) -> Grid {
        let determinant = self.one * self.qq - self.q * self.q;
        // Codes that are all equal fix no line.
        if has_offset && determinant <= 1e-4 * self.one * self.qq {
            return start;
        }
        let scale = ratio(self.one * self.qx - self.q * self.x, determinant);
        let offset = ratio(self.x - scale * self.q, self.one);
        if has_offset && offset <= 0.0 {
            Grid { scale, offset }
        } else {
            Grid { scale: ratio(self.qx, self.qq), offset: 0.0 }
        }
    }
}

/// Grids whose scales and offsets are small whole multiples of two factors, as the K-quants store them.
pub struct Nested<const N: usize> {
    /// The factor of the scales and that of the negated offsets: GGML's `d` and `dmin`.
    pub factors: [f16; 2],
    pub multiples: [[i8; 2]; N],
    pub grids: [Grid; N],
}

/// A block as `N` groups of `LEN` values. The groups lie side by side, one to a vector lane, so that the sums need
/// no reduction across lanes and the compiler can vectorise them without reordering any addition.
pub struct Groups<const N: usize, const LEN: usize> {
    values: [[f32; N]; LEN],
    weights: [[f32; N]; LEN],
    /// Each group's sum of weights, and of weighted values.
    totals: [[f32; 2]; N],
    /// The lowest and highest code.
    codes: [f32; 2],
    is_iq4: bool,
}

impl<const N: usize, const LEN: usize> Groups<N, LEN> {
    /// Splits a block into groups, padding with zeros.
    pub fn new(block: Block, codes: Codes) -> Self {
        let split = |all: &[f32]| -> [[f32; N]; LEN] {
            from_fn(|at| from_fn(|lane| all.get(lane * LEN + at).copied().unwrap_or(0.0)))
        };
        let values = split(block.values);
        let squares: [f32; N] = from_fn(|lane| values.iter().map(|row| row[lane] * row[lane]).sum());
        // Large values count for more, which keeps least squares from shrinking them.
        let floor = squares.map(|sum| (sum / LEN as f32).sqrt());
        let weights: [[f32; N]; LEN] = match block.importance.map(split) {
            None => from_fn(|at| from_fn(|lane| floor[lane] + values[at][lane].abs())),
            Some(importance) => from_fn(|at| {
                from_fn(|lane| importance[at][lane] * (2.0 * floor[lane].powi(2) + values[at][lane].powi(2)).sqrt())
            }),
        };
        let totals: [[f32; 2]; N] = from_fn(|lane| {
            values.iter().zip(&weights).fold([0.0, 0.0], |[one, sum], (x, w)| [one + w[lane], sum + w[lane] * x[lane]])
        });
        let ends =
            if let Codes::Range(lowest, highest) = codes { [lowest.into(), highest.into()] } else { [IQ4[0], IQ4[15]] };
        Self { values, weights, totals, codes: ends, is_iq4: codes == Codes::Iq4 }
    }

    fn has_offset(&self) -> bool {
        self.codes[0] == 0.0
    }

    /// The codes nearest to one value of each group.
    #[inline(always)]
    fn nearest(&self, values: &[f32; N], offsets: &[f32; N], inverses: &[f32; N]) -> [f32; N] {
        /// Adding this leaves no bits for a fraction. Unlike `round`, that vectorises on every processor.
        const ROUNDER: f32 = 12_582_912.0;
        let [lowest, highest] = self.codes;
        if self.is_iq4 {
            let exact: [f32; N] = from_fn(|lane| values[lane] * inverses[lane]);
            return IQ4.windows(2).fold([lowest; N], |nearest, pair| {
                from_fn(|lane| if exact[lane] > (pair[0] + pair[1]) / 2.0 { pair[1] } else { nearest[lane] })
            });
        }
        from_fn(|lane| {
            let exact = (values[lane] - offsets[lane]) * inverses[lane];
            let raised = if exact > lowest { exact } else { lowest };
            ((if raised < highest { raised } else { highest }) + ROUNDER) - ROUNDER
        })
    }

    fn sums(&self, grids: &[Grid; N]) -> [Sums; N] {
        let (offsets, inverses) = (grids.map(|grid| grid.offset), grids.map(|grid| ratio(1.0, grid.scale)));
        let (mut q, mut qq, mut qx) = ([0.0f32; N], [0.0f32; N], [0.0f32; N]);
        for (values, weights) in self.values.iter().zip(&self.weights) {
            for (lane, code) in self.nearest(values, &offsets, &inverses).iter().enumerate() {
                let weighted = weights[lane] * code;
                q[lane] += weighted;
                qq[lane] += weighted * code;
                qx[lane] += weighted * values[lane];
            }
        }
        from_fn(|lane| {
            let [one, x] = self.totals[lane];
            Sums { one, x, q: q[lane], qq: qq[lane], qx: qx[lane] }
        })
    }

    /// The best grid of each group.
    pub fn search(&self) -> [Grid; N] {
        let mut best = [(f32::INFINITY, Grid::default()); N];
        let refit = |best: &mut [(f32, Grid); N], starts: [Grid; N]| {
            for ((best, sums), start) in best.iter_mut().zip(self.sums(&starts)).zip(starts) {
                let grid = sums.solve(start, self.has_offset());
                keep_better(best, (sums.error(grid), grid));
            }
        };
        let ends: [[f32; 2]; N] = from_fn(|lane| {
            self.values.iter().fold([0.0f32, f32::MIN], |[low, high], row| [low.min(row[lane]), high.max(row[lane])])
        });
        let [lowest, highest] = self.codes;
        if self.has_offset() {
            // The span over a little fewer or more levels than there are, laid against either end.
            for extra in [-0.8f32, -0.4, 0.0, 0.4, 0.8, 1.2, 1.6] {
                let scale = |low: f32, high: f32| (high - low) / (highest + extra);
                refit(&mut best, ends.map(|[low, high]| Grid { scale: scale(low, high), offset: low }));
                let from_top = |[low, high]: [f32; 2]| Grid {
                    scale: scale(low, high),
                    offset: (high - highest * scale(low, high)).min(0.0),
                };
                refit(&mut best, ends.map(from_top));
            }
        } else {
            // The largest value near the lowest code, which has no opposite. IQ4's two sides differ throughout.
            let spans: &[(f32, f32, u8)] = if self.is_iq4 {
                &[(0.8 * lowest, 1.1 * lowest, 14), (0.85 * highest, 1.1 * highest, 9)]
            } else {
                &[(0.78 * lowest, lowest - 0.95, 21)]
            };
            let spread = |&(from, to, count): &(f32, f32, u8)| {
                (0..count).map(move |step| from + (to - from) * f32::from(step) / f32::from(count - 1))
            };
            for code in spans.iter().flat_map(spread) {
                refit(&mut best, ends.map(|ends| Grid { scale: largest(ends) / code, offset: 0.0 }));
            }
        }
        for _ in 0..2 {
            let starts = best.map(|(_, grid)| grid);
            refit(&mut best, starts);
        }
        best.map(|(_, grid)| grid)
    }

    /// The best grids whose multiples are within `range`. Rounding a multiple moves the codes, so its neighbours are
    /// tried too.
    pub fn search_nested(&self, range: [i8; 2]) -> Nested<N> {
        let ideal = self.search().map(|grid| [grid.scale, -grid.offset]);
        let [least, most] = range.map(f32::from);
        let factors =
            [0usize, 1].map(|which| f16::from_f32(largest(ideal.map(|it| it[which])) / largest([least, most])));
        let [of_scales, of_offsets] = factors.map(f16::to_f32);
        let grid = |[scale, offset]: [f32; 2]| Grid { scale: scale * of_scales, offset: -offset * of_offsets };
        let rounded = ideal.map(|[scale, offset]| [ratio(scale, of_scales).round(), ratio(offset, of_offsets).round()]);

        let mut best = [(f32::INFINITY, [0.0f32; 2]); N];
        let steps = [0.0f32, -1.0, 1.0];
        for &offset_step in steps.iter().take(if self.has_offset() { 3 } else { 1 }) {
            for scale_step in steps {
                let tried = rounded.map(|[scale, offset]| {
                    [(scale + scale_step).clamp(least, most), (offset + offset_step).clamp(least, most)]
                });
                for ((best, sums), multiples) in best.iter_mut().zip(self.sums(&tried.map(grid))).zip(tried) {
                    keep_better(best, (sums.error(grid(multiples)), multiples));
                }
            }
        }
        let multiples = best.map(|(_, multiples)| multiples);
        Nested { factors, multiples: multiples.map(|pair| pair.map(|it| it as i8)), grids: multiples.map(grid) }
    }

    /// Each value's code, counted from the lowest, in the block's order.
    pub fn codes(&self, grids: &[Grid; N]) -> [u8; BLOCK] {
        let (offsets, inverses) = (grids.map(|grid| grid.offset), grids.map(|grid| ratio(1.0, grid.scale)));
        let codes = self.values.map(|values| self.nearest(&values, &offsets, &inverses));
        let index = |code: f32| {
            if self.is_iq4 {
                IQ4.iter().filter(|&&lower| lower < code).count() as u8
            } else {
                (code - self.codes[0]) as u8
            }
        };
        from_fn(|at| index(codes[at % LEN][at / LEN]))
    }
}

fn keep_better<T>(best: &mut (f32, T), found: (f32, T)) {
    if found.0 < best.0 {
        *best = found;
    }
}

/// The value that is furthest from zero.
pub fn largest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0f32, |best, value| if value.abs() > best.abs() { value } else { best })
}

/// A quotient, or zero for a group of zeros.
pub fn ratio(above: f32, below: f32) -> f32 {
    if below == 0.0 { 0.0 } else { above / below }
}
