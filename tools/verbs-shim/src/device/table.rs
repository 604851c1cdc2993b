//! Objects by their kernel handle. A context's handles are small and dense, so a post finds its
//! QP by one index.
//!
//! A handle from the program is looked up with [`Table::find`], as its object may not be ours. One
//! that the library has stored is an index: a miss is a bug, which panics and so ends the pacing.

use std::ops::{Index, IndexMut};

/// Far more objects than a context can hold. An object beyond it is left to the provider.
pub const MAX_HANDLE: u32 = 1 << 22;

pub struct Table<T>(Vec<Option<Box<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub fn find(&mut self, handle: u32) -> Option<&mut T> {
        self.0.get_mut(handle as usize)?.as_deref_mut()
    }

    pub fn insert(&mut self, handle: u32, object: Box<T>) {
        let index = handle as usize;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(object);
    }

    pub fn remove(&mut self, handle: u32) -> Option<Box<T>> {
        self.0.get_mut(handle as usize)?.take()
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().filter_map(|slot| slot.as_deref_mut())
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, handle: u32) -> &T {
        self.0[handle as usize].as_deref().expect("a stored handle names a live object")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, handle: u32) -> &mut T {
        self.0[handle as usize].as_deref_mut().expect("a stored handle names a live object")
    }
}
