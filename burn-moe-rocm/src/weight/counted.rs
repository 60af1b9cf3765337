//! Counting the values of packed weights wherever they are in a module.

use burn::module::{Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Int, Tensor};

use super::format::parse;

/// A module whose `num_params` includes every packed weight. Burn counts only floats within an option or a tuple.
/// Records do not show this wrapper.
#[derive(Clone, Debug)]
pub struct Counted<M>(pub M);

#[derive(Default)]
struct Count {
    total: usize,
    is_format: bool,
}

impl ModuleVisitor for Count {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.is_format = (name, container) == ("format", "Struct:Weight");
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.total += param.lazy_shape().num_elements();
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        if self.is_format {
            self.total +=
                parse(&param.val().into_data().iter().collect::<Vec<_>>()).map_or(0, |it| Module::num_params(&it));
        }
    }
}

impl<M: Module> Module for Counted<M> {
    fn num_params(&self) -> usize {
        let mut count = Count::default();
        self.0.visit(&mut count);
        count.total
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.0.visit(visitor);
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        Self(self.0.map(mapper))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device))
    }

    fn train(self) -> Self {
        Self(self.0.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize())
    }
}

impl<M: ModuleDisplayDefault> ModuleDisplayDefault for Counted<M> {
    fn content(&self, content: Content) -> Option<Content> {
        self.0.content(content)
    }
}

impl<M: ModuleDisplay> ModuleDisplay for Counted<M> {}
