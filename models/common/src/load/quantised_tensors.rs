//! The tensors in which GPTQ, AWQ, compressed-tensors, Quark, ModelOpt and FP8 checkpoints store a quantised module. In the
//! shapes below, `P` is the number of codes in a 32-bit word, and `G` that of groups in a row.

use burn_moe_checkpoint::Element;

use super::integers::{Along, Fields, IntegerMatrix};
use super::matrix::{Data, MX_BLOCK, NV_BLOCK};
use super::quantization_config::{Method, Mx};
use super::tensors::Tensors;
use crate::Result;

impl Tensors<'_> {
    /// The module whose `.weight` is `name`, if it is stored quantised.
    pub fn quantised_module<'n>(&self, name: &'n str) -> Option<&'n str> {
        let module = name.strip_suffix(".weight")?;
        let telling: &[&str] = match self.quantization.as_ref()?.method {
            Method::Gptq { .. } | Method::Awq => &["qweight"],
            Method::CompressedTensors => &["weight_packed", "weight_scale"],
            Method::Quark { .. } | Method::ModelOpt => &["weight_scale"],
            Method::Fp8 => &["weight_scale_inv", "weight_scale"],
        };
        telling.iter().any(|part| self.has(&format!("{module}.{part}"))).then_some(module)
    }

    pub fn quantised(&mut self, module: &str, shape: [usize; 2]) -> Result<Data> {
        let at = |part| format!("{module}.{part}");
        // What quantised activations would need, and what the configuration already tells.
        for unused in ["input_scale", "input_global_scale", "input_zero_point", "output_scale", "weight_shape"] {
            self.optional(&at(unused));
        }
        self.skip_zeros(&at("bias"));

        match self.quantization.as_ref().map(|quantization| quantization.method.clone()) {
            Some(Method::Gptq { symmetric, zero_offset }) => {
                self.gptq(module, shape, (!symmetric).then_some(zero_offset))
            }
            Some(Method::Awq) => self.awq(module, shape),
            Some(Method::Quark { patterns, others }) => {
                let mut matching =
                    patterns.iter().filter(|(pattern, _)| pattern.matches(module)).map(|&(_, element)| element);
                let element = matching.next().unwrap_or(others);
                if matching.any(|other| other != element) {
                    return Err(self.fault(&at("weight"), "is given two types by layer_quant_config"));
                }
                self.microscaled(module, "weight", element, shape)
            }
            Some(Method::ModelOpt) if self.has(&at("weight_scale_2")) => {
                let factor = self.scalar(&at("weight_scale_2"))?;
                self.nvfp4(module, "weight", factor, shape)
            }
            _ if !self.has(&at("weight_packed")) => self.fp8(module, shape),
            _ if self.has(&at("weight_global_scale")) => {
                let divisor = self.scalar(&at("weight_global_scale"))?;
                self.nvfp4(module, "weight_packed", divisor.recip(), shape)
            }
            _ if self.required(&at("weight_packed"))?.element == Element::U8 => {
                self.microscaled(module, "weight_packed", Mx::Fp4, shape)
            }
            _ => self.compressed_tensors(module, shape),
        }
    }

    /// Reads a GPTQ module: `qweight [in/P, out]`, `qzeros [G, out/P]`, `scales [G, out]` and `g_idx [in]`.
    fn gptq(&mut self, module: &str, [out, depth]: [usize; 2], zero_offset: Option<u8>) -> Result<Data> {
        let at = |part| format!("{module}.{part}");
        let bits = self.bits(&at("qweight"), 0, depth)?;
        let [group, groups] = self.groups(&at("scales"), 0, depth)?;
        self.optional(&at("qzeros"));
        let zeros = zero_offset.map(|offset| {
            Ok::<_, crate::Error>((self.fields(&at("qzeros"), bits, [out, groups], Along::Rows, true)?, offset))
        });
        Ok(Data::Integers(IntegerMatrix {
            codes: self.fields(&at("qweight"), bits, [out, depth], Along::Columns, true)?,
            zeros: zeros.transpose()?,
            scales: self.floats(&at("scales"), &[groups, out])?,
            scale_strides: [1, out],
            shuffle: self.shuffle(&at("g_idx"), depth, [group, groups])?,
            group,
            groups,
        }))
    }

    /// Reads an AWQ module: `qweight [in, out/8]`, `qzeros [G, out/8]` and `scales [G, out]`.
    fn awq(&mut self, module: &str, [out, depth]: [usize; 2]) -> Result<Data> {
        let at = |part| format!("{module}.{part}");
        let [group, groups] = self.groups(&at("scales"), 0, depth)?;
        Ok(Data::Integers(IntegerMatrix {
            codes: self.fields(&at("qweight"), 4, [out, depth], Along::AwqRows, true)?,
            zeros: Some((self.fields(&at("qzeros"), 4, [out, groups], Along::AwqRows, true)?, 0)),
            scales: self.floats(&at("scales"), &[groups, out])?,
            scale_strides: [1, out],
            shuffle: None,
            group,
            groups,
        }))
    }

    /// Reads a compressed-tensors module: `weight_packed [out, in/P]`, `weight_scale [out, G]`, and perhaps
    /// `weight_zero_point [out/P, G]` and `weight_g_idx [in]`.
    fn compressed_tensors(&mut self, module: &str, [out, depth]: [usize; 2]) -> Result<Data> {
        let at = |part| format!("{module}.weight_{part}");
        let bits = self.bits(&at("packed"), 1, depth)?;
        let [group, groups] = self.groups(&at("scale"), 1, depth)?;
        let required = self.quantization.as_ref().is_some_and(|quantization| quantization.zeros);
        let zeros = if required
            || self.checkpoint.tensor(&at("zero_point")).is_some_and(|zeros| zeros.element == Element::I32)
        {
            Some((self.fields(&at("zero_point"), bits, [out, groups], Along::Rows, false)?, 0))
        } else {
            self.skip_zeros(&at("zero_point"));
            None
        };
        Ok(Data::Integers(IntegerMatrix {
            codes: self.fields(&at("packed"), bits, [out, depth], Along::Columns, false)?,
            zeros,
            scales: self.floats(&at("scale"), &[out, groups])?,
            scale_strides: [groups, 1],
            shuffle: self.shuffle(&at("g_idx"), depth, [group, groups])?,
            group,
            groups,
        }))
    }

    fn microscaled(&mut self, module: &str, codes: &str, element: Mx, [out, depth]: [usize; 2]) -> Result<Data> {
        let codes = format!("{module}.{codes}");
        let bits = if element == Mx::Fp4 { 4 } else { 6 };
        if !depth.is_multiple_of(MX_BLOCK) {
            return Err(self.fault(&codes, &format!("has rows of {depth}, which are not whole blocks of {MX_BLOCK}")));
        }
        Ok(Data::Mx {
            element,
            codes: self.bytes(&codes, Element::U8, &[out, depth * bits / 8])?,
            exponents: self.bytes(&format!("{module}.weight_scale"), Element::U8, &[out, depth / MX_BLOCK])?,
        })
    }

    fn nvfp4(&mut self, module: &str, codes: &str, factor: f32, [out, depth]: [usize; 2]) -> Result<Data> {
        let codes = format!("{module}.{codes}");
        if !depth.is_multiple_of(NV_BLOCK) {
            return Err(self.fault(&codes, &format!("has rows of {depth}, which are not whole blocks of {NV_BLOCK}")));
        }
        Ok(Data::Nvfp4 {
            codes: self.bytes(&codes, Element::U8, &[out, depth / 2])?,
            scales: self.bytes(&format!("{module}.weight_scale"), Element::F8E4M3, &[out, depth / NV_BLOCK])?,
            factor,
        })
    }

    /// Reads an FP8 module: `weight [out, in]`, and a scale for the matrix, for each row or for each block. Under either
    /// of its names, the scale multiplies.
    fn fp8(&mut self, module: &str, shape @ [out, depth]: [usize; 2]) -> Result<Data> {
        let at = |part| format!("{module}.{part}");
        let codes = self.bytes(&at("weight"), Element::F8E4M3, &shape)?;
        let name = if self.has(&at("weight_scale_inv")) { at("weight_scale_inv") } else { at("weight_scale") };
        let stored = self.required(&name)?.shape.clone();
        let blocks = |[height, width]: [usize; 2]| vec![out.div_ceil(height), depth.div_ceil(width)];
        let (block, expected) = match (self.quantization.as_ref().and_then(|it| it.block), &stored[..]) {
            (Some(block), _) if blocks(block) == stored => (block, stored),
            (_, [] | [1] | [1, 1]) => (shape, stored),
            (_, &[rows] | &[rows, 1]) if rows == out => ([1, depth], stored),
            (block, _) => (block.unwrap_or([1, depth]), blocks(block.unwrap_or([1, depth]))),
        };
        Ok(Data::Fp8 { codes, scales: self.floats(&name, &expected)?, block })
    }

    fn scalar(&mut self, name: &str) -> Result<f32> {
        let rank = self.required(name)?.shape.len();
        self.floats(name, &vec![1; rank]).map(|value| value.at(0))
    }

    /// Some writers store a bias or a zero point that is all zeros. Any other is left, to be refused.
    fn skip_zeros(&mut self, name: &str) {
        if self.checkpoint.tensor(name).is_some_and(|tensor| tensor.bytes.iter().all(|&byte| byte == 0)) {
            self.optional(name);
        }
    }

    /// The bits of a code, from the length of the axis that `depth` codes are packed along.
    fn bits(&mut self, name: &str, axis: usize, depth: usize) -> Result<usize> {
        let shape = &self.required(name)?.shape;
        let bits = [4, 8].into_iter().find(|bits| shape.get(axis) == Some(&(depth * bits).div_ceil(32)));
        bits.ok_or_else(|| self.fault(name, &format!("has shape {shape:?}, which is not {depth} codes of 4 or 8 bits")))
    }

    /// The columns in a group and the groups in a row, from an axis of the scales.
    fn groups(&mut self, name: &str, axis: usize, depth: usize) -> Result<[usize; 2]> {
        let shape = &self.required(name)?.shape;
        let groups = shape.get(axis).copied().filter(|groups| (1..=1 << 16).contains(groups)).unwrap_or(0);
        let mut named = self.quantization.iter().flat_map(|quantization| quantization.groups.iter().copied());
        let group = named
            .find(|&group| depth.div_ceil(group) == groups)
            .or(depth.is_multiple_of(groups).then(|| depth / groups));
        let group = group.ok_or_else(|| {
            self.fault(name, &format!("has shape {shape:?}, which fits no groups of {depth} columns"))
        })?;
        Ok([group, groups])
    }

    /// Reads an I32 tensor of packed codes or zero points, which is stored transposed or not. `shape` is the
    /// table's once unpacked.
    fn fields(
        &mut self,
        name: &str,
        bits: usize,
        mut shape: [usize; 2],
        along: Along,
        transposed: bool,
    ) -> Result<Fields> {
        let packed = &mut shape[usize::from(along == Along::Columns)];
        *packed = (*packed * bits).div_ceil(32);
        let (stored, strides) = if transposed { ([shape[1], shape[0]], [1, shape[0]]) } else { (shape, [shape[1], 1]) };
        Ok(Fields { bytes: self.bytes(name, Element::I32, &stored)?, bits, strides, along })
    }

    /// Reads `g_idx`, the group of each column. `None` if it is not stored, or if the groups are consecutive columns.
    fn shuffle(&mut self, name: &str, depth: usize, [group, groups]: [usize; 2]) -> Result<Option<Vec<u16>>> {
        if !self.has(name) && !self.quantization.as_ref().is_some_and(|quantization| quantization.shuffled) {
            return Ok(None);
        }
        let bytes = self.bytes(name, Element::I32, &[depth])?;
        let stored = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize);
        if stored.clone().any(|found| found >= groups) {
            return Err(self.fault(name, &format!("names a group outside 0 to {}", groups - 1)));
        }
        let in_order = stored.clone().eq((0..depth).map(|column| column / group));
        Ok((!in_order).then(|| stored.map(|found| found as u16).collect()))
    }
}
