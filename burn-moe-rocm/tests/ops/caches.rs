//! Writing in place. The model tests cover snapshots, since only a later pass can read a cache.

use burn::tensor::DType::{F32, I32};
use burn::tensor::TensorData;
use burn_moe_rocm::{Cache, GraphInput, GraphOutput, Ids, PageTable, Place, PlaceTable, Places};

use crate::support::{On, integers, values};

fn overwriting_gives_new_values(on: &On) {
    let mut ids = Ids::new(&[0; 300], &on.device);
    ids.overwrite(&(0..300).collect::<Vec<_>>()).unwrap();
    assert_eq!(integers(ids.tensor()), (0..300).collect::<Vec<_>>());
}

fn a_graph_input_takes_values_and_a_graph_output_gives_them_back(on: &On) {
    let (mut input, data) =
        (GraphInput::new([2, 3], F32, &on.device), TensorData::from([[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]]));
    input.overwrite(data.clone()).unwrap();
    let floats = vec![input.tensor(), input.tensor() * 2.0];
    let read = GraphOutput::new(floats, vec![on.ids(&[7, -1], [2, 1], I32)]).read().unwrap();
    assert_eq!(read, [data, TensorData::from([[2f32, 4.0, 6.0], [8.0, 10.0, 12.0]]), TensorData::from([[7], [-1]])]);

    let error = input.overwrite(TensorData::from([[1f32, 2.0]])).unwrap_err();
    assert!(error.to_string().ends_with("([1, 2], F32) cannot replace those of ([2, 3], F32)"), "{error}");
    // A view has no buffer of its own to read.
    let turned = GraphOutput::new(vec![input.tensor().transpose()], Vec::new()).read().unwrap();
    assert_eq!(turned, [TensorData::from([[1f32, 4.0], [2.0, 5.0], [3.0, 6.0]])]);
}

fn a_clone_and_a_snapshot_are_copies(on: &On) {
    // With these taps the result is the input before, since SiLU leaves large values as they are.
    let swap = |cache: &mut Cache, slot, value: f64| {
        let (x, taps) = (on.tensor(&[value; 3], [1, 3], F32), on.tensor(&[1.0, 1.0, 1.0, 0.0, 0.0, 0.0], [2, 3], F32));
        values(on.ops.causal_conv(x, taps, cache, &on.places(&[(slot, 1)])).unwrap())
    };
    let mut cache = Cache::new([2, 1, 1, 3], F32, &on.device);
    swap(&mut cache, 1, 32.0);
    let (mut clone, snapshot) = (cache.clone(), cache.snapshot(1, 1).unwrap());
    swap(&mut cache, 1, 64.0);
    cache.restore(0, &snapshot).unwrap();
    assert_eq!(
        [swap(&mut cache, 0, 0.0), swap(&mut cache, 1, 0.0), swap(&mut clone, 1, 0.0)],
        [[32.0; 3], [64.0; 3], [32.0; 3]]
    );
    swap(&mut cache, 0, 48.0);
    cache.copy_within(0, 1, 1).unwrap();
    assert_eq!([swap(&mut cache, 0, 0.0), swap(&mut cache, 1, 0.0)], [[48.0; 3]; 2]);
}

tests!([cpu_native | gpu_native] for
    overwriting_gives_new_values,
    a_graph_input_takes_values_and_a_graph_output_gives_them_back,
    a_clone_and_a_snapshot_are_copies,
);

#[test]
fn a_page_that_is_missing_or_outside_the_pool_is_refused() {
    let mut table = PageTable::new(3, 4, 100).unwrap();
    table.pages_mut(1).extend([2, 3]);
    let refusal = |position| PlaceTable::new(&[Place::new(1, position)], Some(&table)).err().map(|it| it.to_string());
    assert_eq!(refusal(3), None);
    assert_eq!(refusal(4).unwrap(), "places: slot 1 has a page past 3");
    assert_eq!(refusal(8).unwrap(), "places: slot 1 has 2 pages, but needs 3");
}

#[test]
fn a_slot_whose_tokens_are_apart_or_out_of_order_is_refused() {
    for pass in [[(0, 0), (1, 0), (0, 1)], [(0, 0), (0, 2), (0, 1)]] {
        let error = Places::new(&pass.map(|(slot, position)| Place::new(slot, position)), &On::cpu_native().device)
            .unwrap_err();
        assert_eq!(error.to_string(), "places: the tokens of slot 0 are not together and in order");
    }
}
