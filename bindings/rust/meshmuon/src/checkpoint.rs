use std::path::Path;

use crate::ffi::{Arena, Init};
use crate::tensors::Call;
use crate::{sys, Optimizer, Result, Tensors};

/// Checkpoints are folders of safetensors files, on a file system that all ranks share. They load by
/// parameter name on any mesh. These calls are collective and blocking, and `tensors` holds any state
/// that the caller owns.
impl Optimizer {
    /// Saves the state, replacing the folder's checkpoint atomically and durably.
    pub fn save(&mut self, folder: impl AsRef<Path>, tensors: Tensors<'_>) -> Result<()> {
        self.checkpoint(Call::Save, 0, folder.as_ref(), tensors)
    }

    /// Saves the state and the weights in `tensors`.
    ///
    /// ```
    /// # use meshmuon::{Optimizer, Param, Tensors};
    /// # let folder = std::env::temp_dir().join(format!("meshmuon-doc-{}", std::process::id()));
    /// let mut optimizer = Optimizer::builder().param(Param::new("w", [2, 3])).build()?;
    /// let saved = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    /// optimizer.save_with_weights(&folder, Tensors::new().weight(0, &saved))?;
    ///
    /// let mut loaded = [0.0f32; 6];
    /// optimizer.load_with_weights(&folder, Tensors::new().weight(0, &mut loaded))?;
    /// assert_eq!(loaded, saved);
    /// # std::fs::remove_dir_all(folder)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_with_weights(
        &mut self,
        folder: impl AsRef<Path>,
        tensors: Tensors<'_>,
    ) -> Result<()> {
        self.checkpoint(
            Call::Save,
            sys::MUON_CHECKPOINT_WEIGHTS,
            folder.as_ref(),
            tensors,
        )
    }

    /// Loads the state. A failure on any rank leaves all as they were.
    pub fn load(&mut self, folder: impl AsRef<Path>, tensors: Tensors<'_>) -> Result<()> {
        self.checkpoint(Call::Load { weights: false }, 0, folder.as_ref(), tensors)
    }

    /// Loads the state, and the weights into `tensors`.
    pub fn load_with_weights(
        &mut self,
        folder: impl AsRef<Path>,
        tensors: Tensors<'_>,
    ) -> Result<()> {
        let call = Call::Load { weights: true };
        self.checkpoint(call, sys::MUON_CHECKPOINT_WEIGHTS, folder.as_ref(), tensors)
    }

    fn checkpoint(
        &mut self,
        call: Call,
        flags: i32,
        folder: &Path,
        tensors: Tensors<'_>,
    ) -> Result<()> {
        let loan = self.lend(&tensors, call)?;
        let mut arena = Arena::default();
        let mut desc = sys::muon_checkpoint_desc::init()?;
        desc.flags = flags;
        desc.path = arena.string(folder.as_os_str().as_encoded_bytes())?;
        (desc.tensors, desc.num_tensors) = loan.as_raw();
        let function = match call {
            Call::Save => sys::muon_optimizer_save,
            _ => sys::muon_optimizer_load,
        };
        // SAFETY: the tensors are borrowed until the call returns, and no state is borrowed.
        loan.check(unsafe { function(self.as_raw(), &desc) })
    }
}
