use std::fmt;

/// A figure measured on a sample. It displays as `value ± error`, to 4 decimal places unless told otherwise.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The measured value.
    pub value: f64,
    /// The standard error of `value`, taking the tokens or items as independent. `None` if there was only one.
    ///
    /// For a share of exactly 0 or 1 among `n`, it is `1 / (n + 1)`: the width of Wilson's interval at one standard
    /// error.
    pub standard_error: Option<f64>,
}

impl Estimate {
    /// The estimate of `exp(value)`, with the standard error propagated to first order.
    pub(super) fn exp(self) -> Self {
        let value = self.value.exp();
        Self { value, standard_error: self.standard_error.map(|error| error * value) }
    }

    /// This mean of `count` zeros and ones, as a share. A sample that is all alike has no variance, but its share is
    /// still uncertain.
    pub(super) fn share_of(self, count: usize) -> Self {
        let all_alike = self.value == 0.0 || self.value == 1.0;
        let wilson = 1.0 / (count as f64 + 1.0);
        Self { standard_error: self.standard_error.map(|error| if all_alike { wilson } else { error }), ..self }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = f.precision().unwrap_or(4);
        write!(f, "{:.places$}", self.value)?;
        self.standard_error.map_or(Ok(()), |error| write!(f, " ± {error:.places$}"))
    }
}

/// A running mean and variance.
#[derive(Clone, Copy, Default)]
pub(super) struct Mean {
    count: f64,
    sum: f64,
    /// The sum of squared deviations from the mean, by Welford's update, which avoids cancellation.
    squares: f64,
}

impl Mean {
    pub fn push(&mut self, value: f64) {
        if self.count > 0.0 {
            self.squares += (value - self.sum / self.count).powi(2) * self.count / (self.count + 1.0);
        }
        self.count += 1.0;
        self.sum += value;
    }

    pub fn estimate(self) -> Estimate {
        let standard_error = (self.count > 1.0).then(|| (self.squares / (self.count - 1.0) / self.count).sqrt());
        Estimate { value: self.sum / self.count, standard_error }
    }
}
