//! Matching a row of items against steps of which some stand for any run of items.

/// Matches `items` items against `steps` steps, in at most `steps * items` tests.
///
/// Earlier runs are as short as they can be. `start(step, item)` reports where a step begins; it
/// may be called again for the same step, and the last call holds.
pub(super) fn align(
    steps: usize,
    items: usize,
    is_run: impl Fn(usize) -> bool,
    fits: impl Fn(usize, usize) -> bool,
    mut start: impl FnMut(usize, usize),
) -> bool {
    let (mut step, mut item) = (0, 0);
    // Lengthening the latest run is always enough: it can absorb whatever an earlier one could.
    let mut retry = None;
    while step < steps || item < items {
        if step < steps && is_run(step) {
            start(step, item);
            step += 1;
            retry = Some((step, item + 1));
        } else if step < steps && item < items && fits(step, item) {
            start(step, item);
            (step, item) = (step + 1, item + 1);
        } else if let Some(from) = retry.filter(|&(_, from)| from <= items) {
            (step, item) = from;
            retry = Some((step, item + 1));
        } else {
            return false;
        }
    }
    true
}

/// Matches the bytes of one segment against `glob`, in which `*` is any run.
pub(super) fn align_text(glob: &str, text: &str, start: impl FnMut(usize, usize)) -> bool {
    let (glob, text) = (glob.as_bytes(), text.as_bytes());
    let fits = |step: usize, item: usize| glob[step] == text[item];
    align(glob.len(), text.len(), |i| glob[i] == b'*', fits, start)
}
