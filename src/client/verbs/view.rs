//! Access to registered memory while peers write to it.
//!
//! A `&[u8]` promises the compiler that its bytes do not change, which is untrue of memory that a
//! peer can reach. A view makes no such promise: it copies through raw pointers, and never lends a
//! reference. A write that races with a copy can tear the bytes that are copied, and do no more.
#![allow(unsafe_code)]

use rocecc_core::collective::Kernel;
use std::marker::PhantomData;

/// A range of a [`Buffer`](super::Buffer), to read.
#[derive(Debug, Clone, Copy)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    _buffer: PhantomData<&'a ()>,
}

/// A range of a [`Buffer`](super::Buffer), to write.
#[derive(Debug)]
pub struct ViewMut<'a> {
    start: *mut u8,
    len: usize,
    _buffer: PhantomData<&'a mut ()>,
}

impl View<'_> {
    /// # Safety
    /// The bytes stay readable, and no thread of ours writes them, for as long as the view lives.
    pub(super) unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, _buffer: PhantomData }
    }

    /// Panics unless `out` is as long as the view.
    pub fn copy_to(self, out: &mut [u8]) {
        ViewMut::from(out).copy_from(self);
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the view borrows the slice.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl ViewMut<'_> {
    /// # Safety
    /// The bytes stay writable, and no other view or reference has them, for as long as the view lives.
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, _buffer: PhantomData }
    }

    /// Panics unless `from` is as long as the view.
    pub fn copy_from<'b>(&mut self, from: impl Into<View<'b>>) {
        let from = from.into();
        assert_eq!(from.len, self.len);
        // SAFETY: both have `len` bytes, and this view is the only one of its bytes.
        unsafe { self.start.copy_from_nonoverlapping(from.start, self.len) }
    }

    pub fn fill(&mut self, byte: u8) {
        // SAFETY: the view has `len` writable bytes.
        unsafe { self.start.write_bytes(byte, self.len) }
    }

    /// Stores `a op b`, where `a` defaults to the view's own bytes. Panics unless all are equally long.
    pub fn combine(&mut self, kernel: &Kernel, a: Option<View<'_>>, b: View<'_>) {
        assert!(a.is_none_or(|a| a.len == self.len) && b.len == self.len);
        let a = a.map_or(self.start.cast_const(), |a| a.start);
        // SAFETY: each has `len` bytes, and no other view overlaps this one.
        unsafe { kernel.combine_raw(self.start, a, b.start, self.len) }
    }
}

impl<'a> From<&'a mut [u8]> for ViewMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the view borrows the slice uniquely.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rocecc_core::collective::{DataType, Instructions, Operation};

    #[test]
    fn a_view_touches_its_own_bytes_only() {
        let sum = Kernel::new(Instructions::best(), DataType::U8, Operation::Sum, 1);
        let (mut bytes, other) = ([0; 6], [1, 2, 3]);
        let other = View::from(&other[..]);
        ViewMut::from(&mut bytes[..2]).fill(9);
        let mut view = ViewMut::from(&mut bytes[2..5]);
        view.combine(&sum, Some(other), other);
        view.combine(&sum, None, other);
        assert_eq!(View::from(&bytes[..]).to_vec(), [9, 9, 3, 6, 9, 0]);
    }

    #[test]
    #[should_panic(expected = "left == right")]
    fn a_copy_of_another_length_is_refused() {
        View::from(&[0; 3][..]).copy_to(&mut [0; 2]);
    }
}
